"""Time that redaction takes on adversarial text of two sizes. A ratio near 1 is linear; 8 would be quadratic."""

import time

from observer.redaction.text import redact_text

SMALL_CHARS, LARGE_CHARS = 1 << 16, 1 << 19
UNITS = [
    "An ordinary sentence, with loss=0.25 in it. ",
    *[
        r"a",
        r"-",
        r"token",
        r"token=",
        r"pad_token=",
        r"pad_token=[",
        r"token=(",
        r"key='",
        r"://a:",
        r"://a@",
        r"a:b@",
        r"eyJ-",
        r"sk-",
        r"hf_",
        r"\\",
        r"%25",
        r"<token>",
    ],
    "--token ",
    "max_tokens: ",
    "password:\n",
    "curl ",
    "grant ",
    "IDENTIFIED BY '",
    "password=a,key=",
    "value='",
    "-----BEGIN PRIVATE KEY",
]


def measure_seconds_per_char(unit: str, char_count: int) -> float:
    text = unit * (char_count // len(unit)) + "@ token"
    started = time.process_time()
    redact_text(text)
    return (time.process_time() - started) / len(text)


def main() -> None:
    print(f"{'repeated text':50} us/char  ratio of us/char, {LARGE_CHARS:,} to {SMALL_CHARS:,} characters")
    for unit in UNITS:
        small_s, large_s = (
            min(measure_seconds_per_char(unit, count) for _ in range(2)) for count in (SMALL_CHARS, LARGE_CHARS)
        )
        print(f"{unit!r:50} {large_s * 1e6:7.2f}  {large_s / small_s:.2f}")


if __name__ == "__main__":
    main()
