"""Too slow for `make test`: it waits for real pings."""

from support.fleet import silence_one, three_servers


def test_a_silent_server_fails_no_call():
    with three_servers() as servers:
        silence_one([server.address for server in servers], servers)
