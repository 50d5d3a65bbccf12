"""The file that a worker's or keeper's probe reads."""

from celeriac_workers.heartbeat import Heartbeat


def test_a_full_disk_is_logged_once_and_does_not_end_the_role(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("celeriac_workers.heartbeat._EVERY_S", 0)
    heartbeat = Heartbeat(file := tmp_path / "heartbeat")
    heartbeat.beat()
    file.unlink()
    file.symlink_to("/dev/full")

    heartbeat.beat(is_ready=False)
    heartbeat.beat(is_ready=False)
    file.unlink()
    heartbeat.beat()

    assert caplog.text.count("No space left") == 1
    assert file.read_text() == "ready\n"
