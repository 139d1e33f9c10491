import observer
from tests.support.servers import wait_for


def test_sampling_changes_a_live_run_with_no_server(training, out, as_json):
    run = training(id="a")
    assert out("sampling", "a") == "Sampling of a: automatic\n"
    assert "1 in 5 steps, with operators in 1 in 2 samples" in out("sampling", "a", 5, "--operator-ratio", 2)
    assert run.sampling == observer.Sampling(5, operator_ratio=2)
    # Its server is gone before the run obeys.
    assert as_json("sampling", "a", "off", "--wait", 0)["sampling"]["init_rate"] == 0
    wait_for(lambda: run.sampling == observer.Sampling(0))


def test_a_command_for_a_later_step_is_reported_as_pending(sqlite_server, training, out):
    run = training(id="a")
    assert "has not applied it yet" in out("sampling", "a", 1, "--step", 10**9, "--wait", 0)
    assert run.sampling is None


def test_capture_prints_the_step_that_it_asked_for(sqlite_server, training, out, as_json, refused):
    import torch

    training(lambda: torch.ones(8, 4) @ torch.ones(4, 2), id="a")
    assert "has no capture" in refused("capture", "a", "--latest")
    first = as_json("capture", "a")
    assert [one["input_shapes"] for one in first["operators"] if one["name"] == "aten::mm"] == [[[8, 4], [4, 2]]]
    assert "8×4, 4×2" in out("capture", "a", "--latest", "--all")
    assert as_json("capture", "a")["step"] > first["step"]


def test_what_cannot_be_obeyed_is_refused(sqlite_server, recorded, refused):
    run, _ = recorded(id="a")
    assert "RATE must be" in refused("sampling", "a", "0.5", code=2)
    assert "--operator-ratio needs a number" in refused("sampling", "a", "auto", "--operator-ratio", 2, code=2)
    assert "--followup-rate (9) must not exceed RATE" in refused("sampling", "a", 2, "--followup-rate", 9, code=2)
    run.close()
    assert "has ended (finished)" in refused("capture", "a")
    sqlite_server.http.post("/runs", json={"id": "b"})
    sqlite_server.clock.ahead_s = 3600
    assert "is lost" in refused("sampling", "b", 1)
