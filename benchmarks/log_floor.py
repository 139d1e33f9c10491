"""`log` of ten floats, beside the least that plain Python can do for each of its promises."""

import operator
import os
import random
import statistics
import struct
import tempfile
import threading
import time
import zlib

import observer

NAMES = ["loss", *(f"metric/{index}" for index in range(9))]
STEPS = [{name: random.random() for name in NAMES} for _ in range(20_000)]
ROUNDS = 15


def contenders(run, file):
    read, pack, pack_checksum = operator.itemgetter(*NAMES), struct.Struct("<10xqd10d").pack, struct.Struct("<I").pack
    write, crc32, now, lock, record = os.write, zlib.crc32, time.time, threading.RLock(), bytes(110)

    def written(values, step):
        write(file, record)

    def packed(values, step):
        body = pack(step, now(), *read(values))
        write(file, body + pack_checksum(crc32(body)))

    def checked(values, step):
        with lock:
            numbers = read(values)
            for number in numbers:
                if type(number) is not float:
                    return
            body = pack(step, now(), *numbers)
            write(file, body + pack_checksum(crc32(body)))

    return {
        "one write": written,
        "packed, with a checksum": packed,
        "with a lock and a check of types": checked,
        "log": run.log,
    }


def median_s(log):
    calls, clock = [], time.perf_counter
    for step, values in enumerate(STEPS):
        called = clock()
        log(values, step)
        calls.append(clock() - called)
    return statistics.median(calls)


with (
    tempfile.TemporaryDirectory() as directory,
    observer.Run(dir=directory, url="", quiet=True) as run,
    open(f"{directory}/floor", "ab") as floor,
):
    logs = contenders(run, floor.fileno())
    rounds = [[median_s(log) for log in logs.values()] for _ in range(ROUNDS)]
for name, seconds in zip(logs, zip(*rounds, strict=True), strict=True):
    print(f"{name:<34}{statistics.median(seconds) * 1e6:.2f} us")
