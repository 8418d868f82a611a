import socket

from tests.sharding.processes import finish, pytest_on_four_devices, start


def test_small_networks_on_four_devices():
    pytest_on_four_devices("small_networks.py")


def test_two_processes_of_two_devices():
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        _, port = placeholder.getsockname()
    finish(*(start("-m", "tests.sharding.one_of_two", port, id, devices=2) for id in range(2)))
