"""Writing TensorBoard event files, importing them, and reading the result."""

from typer.testing import CliRunner

from observer_server.cli import build_app

START = 1_600_000_000


def run_import(logdir, *options, server=None, code=0):
    where = ["--url", server.url] if server else []
    env = {"OBSERVER_TOKEN": server.token} if server else {}
    arguments = ["import", "tensorboard", str(logdir), *where, *options]
    result = CliRunner().invoke(build_app(), arguments, env=env, catch_exceptions=False)
    assert result.exit_code == code, result.stderr
    return result


def write(path, *events):
    """Appends `(tag, step, value, seconds)` as simple values, and events as they are."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    path.parent.mkdir(exist_ok=True, parents=True)
    with open(path, "ab") as file:
        for event in events:
            if isinstance(event, tuple):
                tag, step, value, seconds = event
                event = Event(
                    wall_time=START + seconds, step=step, summary={"value": [{"tag": tag, "simple_value": value}]}
                )
            RecordWriter(file).write(event.SerializeToString())


def curves(client, run_id, **filters):
    found = {metric.name: client.series(run_id, metric.name, **filters) for metric in client.metrics(run_id)}
    return {name: list(zip(each.step.tolist(), each.value.tolist(), strict=True)) for name, each in found.items()}
