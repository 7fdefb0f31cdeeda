import pytest


@pytest.fixture
def restart(serve):
    """Ends a server by a signal, and starts another at its address and on its data."""

    def again(server, *flags, signal=9, **options):
        server.process.send_signal(signal)
        server.process.wait()
        return serve(*flags, listen=server.address, data=server.data, **options)

    return again
