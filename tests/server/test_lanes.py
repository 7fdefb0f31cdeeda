"""The sockets that carry RPCs beside gRPC, and the memory that they share on one host."""

import fcntl
import gc
import hashlib
import math
import mmap
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest
from google.rpc import status_pb2
from google.rpc.code_pb2 import DEADLINE_EXCEEDED

import ndwire
from ndwire._transport import dial
from ndwire._transport.channel import Channel
from ndwire._transport.credentials import Credentials
from ndwire.v1 import function_pb2, lane_pb2, lane_service_pb2_grpc, run_pb2, session_pb2
from support.numerics import assert_same
from support.proxies import LossyProxy, cutting_proxy
from support.servers import Raw, Server, array, eventually, fails, operand

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="lanes are for Linux")

MIB = 1 << 20
LARGE = np.arange(9 * MIB // 8 + 3.0)
ENDLESS = {"power_iters": 10**12}


def segments(pid):
    return Path(f"/proc/{pid}/maps").read_text().count("memfd:ndwire")


def lanes(server):
    """How many it has on Unix sockets, and on TCP."""
    process, ports = psutil.Process(server.process.pid), (server.address, server.http)
    unix = sum("ndwire-" in each.laddr for each in process.net_connections("unix"))
    # One of those is the listener.
    unix = max(unix - 1, 0)
    tcp = [each.laddr.port for each in process.net_connections("tcp") if each.raddr]
    return unix, sum(not any(known.endswith(f":{port}") for known in ports) for port in tcp)


@contextmanager
def on_lane(server, shared_memory=True, **options):
    """A client whose next call takes a lane."""
    with ndwire.connect(server.address, shared_memory=shared_memory, **options) as client:
        assert_same(client.call("negative", LARGE), -LARGE)
        assert any(lanes(server))
        yield client


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("lanes"), "--memory-limit=256MiB") as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def quiet(own):
    """That server, with no lane left from another test."""
    eventually(lambda: lanes(own) == (0, 0) and not segments(own.process.pid))
    return own


@pytest.mark.parametrize(
    ("flag", "shared_memory", "kinds"),
    [
        ("all", True, (True, False)),
        ("all", False, (False, True)),
        ("local", True, (True, False)),
        ("local", False, (False, False)),
        ("off", True, (False, False)),
    ],
)
def test_each_side_has_a_say_in_the_lane(serve, flag, shared_memory, kinds):
    server = serve(f"--lanes={flag}")
    with ndwire.connect(server.address, shared_memory=shared_memory) as client:
        assert_same((client.put(LARGE) + 1).numpy(), LARGE + 1)
        assert tuple(map(bool, lanes(server))) == kinds
        assert bool(segments(server.process.pid)) == kinds[0]
    eventually(lambda: lanes(server) == (0, 0) and not segments(server.process.pid))


def test_a_proxy_is_not_bypassed(quiet):
    with cutting_proxy([quiet], 0, cuts=0) as address, ndwire.connect(address) as client:
        assert_same((client.put(LARGE) + 1).numpy(), LARGE + 1)
        assert lanes(quiet) == (0, 0)


def test_a_first_upload_has_a_lane_beside_the_sessions(quiet):
    with ndwire.connect(quiet.address) as client:
        client.put(LARGE).wait()
        assert (lanes(quiet), segments(quiet.process.pid)) == ((2, 0), 1)


def test_a_tcp_lane_watches_for_silence_itself(own):
    with on_lane(own, shared_memory=False, timeout=8) as client:
        option = client._transport._sockets._idle[-1].lane.pipe.socket.getsockopt
        assert option(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert option(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) == 8000


@pytest.mark.parametrize("kind", [TimeoutError, ndwire.DeadlineExceeded])
def test_a_signal_handlers_timeout_is_raised_and_not_taken_for_a_break(own, kind):
    def give_up(*arguments):
        raise kind("the handler's")

    before = signal.signal(signal.SIGUSR1, give_up)
    try:
        with on_lane(own) as client:
            signalled = threading.main_thread().ident, signal.SIGUSR1
            threading.Timer(0.2, signal.pthread_kill, signalled).start()
            with pytest.raises(kind, match="the handler's"):
                client.call("spectral_norm", np.eye(2), timeout=20, **ENDLESS)
            assert client.call("negative", 1, timeout=20) == -1
    finally:
        signal.signal(signal.SIGUSR1, before)
    eventually(lambda: not own.worker().active)


def test_a_call_on_a_broken_lane_is_repeated_and_raises_no_sigpipe(own):
    heard = []
    before = signal.signal(signal.SIGPIPE, lambda *arguments: heard.append(arguments))
    try:
        with on_lane(own) as client:
            retries = own.metrics()["retries_total", "client"]
            carrier = client._transport._sockets._idle[-1]
            carrier.lane.pipe.socket.shutdown(socket.SHUT_WR)
            eventually(lambda: carrier not in client._transport._sockets._all)
            client._transport._sockets._idle.append(carrier)
            assert client.call("negative", 1) == -1
    finally:
        signal.signal(signal.SIGPIPE, before)
    assert (heard, own.metrics()["retries_total", "client"]) == ([], retries + 1)


def test_a_lane_that_is_out_of_reach_is_not_asked_for_again(quiet, monkeypatch):
    tries = []
    monkeypatch.setattr(dial, "connect", lambda *arguments: tries.append(arguments))
    with ndwire.connect(quiet.address) as client:
        for _ in range(3):
            assert_same(client.call("negative", LARGE), -LARGE)
        assert (len(tries), int(client.put(1) + 1)) == (1, 2)


@pytest.mark.parametrize("carrier", ["segment", "tcp", "tunnel", "grpc"])
def test_every_carrier_gives_the_same_results_and_errors(own, carrier):
    with ExitStack() as stack:
        address = own.address
        if carrier == "tunnel":
            address = stack.enter_context(cutting_proxy([own], 0, cuts=0))
        elif carrier == "grpc":
            address = stack.enter_context(LossyProxy(own)).address
        client = stack.enter_context(ndwire.connect(address, shared_memory=carrier != "tcp"))
        wide = np.arange(3 * 700_001, dtype=">i4").reshape(3, -1)
        for x in (LARGE, LARGE[: MIB // 8 + 1], LARGE[: MIB // 2], wide, wide.T, wide[:, ::-2]):
            got = client.call("reshape", x, shape=x.shape)
            assert_same(got, x.astype(got.dtype))
        assert_same(client.put(LARGE)[::-1].numpy(), LARGE[::-1])
        with pytest.raises(ndwire.ResourceExhausted, match="an upload of") as caught:
            client.call("negative", np.broadcast_to(1.0, 2**30))
        assert caught.value.reason == "MEMORY_LIMIT"
        assert caught.value.request_id in own.log
        with pytest.raises(ndwire.InvalidArgument, match="must be finite"):
            client.call("matrix_rank", [[np.nan]])
        parts = [np.full(size, size, "f4") for size in [1, 250_000, 2, 16_384, 16_380, 3] * 8]
        held = [client.put(part) + 1 for part in parts]
        for got, part in zip(client.get(*held), parts, strict=True):
            assert_same(got, part + 1)
        client.functions.publish("double", lambda x: x + x, (LARGE[0],), batched=True)
        client.functions.share("double", "*")
        double = client.functions.get("double")
        for x in (LARGE[:2], LARGE[: MIB // 2]):
            assert_same(double(x), x + x)
        assert_same(double(client.put(LARGE[:2])).numpy(), 2 * LARGE[:2])
        assert [each.shared_with for each in client.functions.list()] == [("*",)]
        client.functions.delete("double")


@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_deadline_and_ctrl_c_stop_work_on_a_lane(own, shared_memory):
    def interrupt():
        eventually(lambda: own.worker().active)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with on_lane(own, shared_memory) as client:
        with pytest.raises(ndwire.DeadlineExceeded, match=r"timeout of 0\.2 s"):
            client.call("spectral_norm", np.eye(2), timeout=0.2, **ENDLESS)
        eventually(lambda: not own.worker().active)
        assert_same(client.call("negative", LARGE, timeout=30), -LARGE)
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            threading.Thread(target=interrupt).start()
            with pytest.raises(KeyboardInterrupt):
                client.call("spectral_norm", np.eye(2), **ENDLESS)
        finally:
            signal.signal(signal.SIGINT, before)
        eventually(lambda: not own.worker().active)
        assert client.call("negative", 1) == -1


def test_a_broken_lane_resumes_with_nothing_lost_or_run_twice(serve):
    server = serve()
    add_one = ndwire.program(lambda x: x + 1)
    x = server.client.put(0).wait()
    for step in range(1, 101):
        x = add_one(x)
        if step % 20 == 0:
            x._value.session.stream._duplex._pipe.end()
        if step % 10 == 0:
            assert int(x) == step
    assert server.worker().completed == 100


def test_an_idle_lane_is_ended_without_complaint(serve):
    server = serve("--stall-timeout=1s")
    with on_lane(server) as client:
        eventually(lambda: lanes(server) == (0, 0))
        assert_same(client.call("negative", LARGE), -LARGE)
    assert "cut off" not in server.log


@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_server_that_stops_answering_is_noticed(serve, shared_memory):
    server = serve()
    with on_lane(server, shared_memory, timeout=1) as client:
        x = client.put(1).wait()
        assert_same(client.call("negative", LARGE), -LARGE)
        server.freeze()
        with pytest.raises(ndwire.DeadlineExceeded, match="no sign of life"):
            client.call("negative", 1)
        y = x + 1
        with pytest.raises((ndwire.DeadlineExceeded, ndwire.Unavailable)):
            y.numpy()
        server.process.send_signal(signal.SIGCONT)
        assert int(y) == 2


def test_a_revoked_token_loses_its_lanes(serve, tmp_path):
    (tokens := tmp_path / "tokens").write_text("ada:ada-secret\n")
    server = serve(f"--tokens={tokens}")
    with on_lane(server, token="ada-secret") as client:
        tokens.write_text("bob:another-secret\n")
        eventually(lambda: lanes(server) == (0, 0))
        with pytest.raises(ndwire.Unauthenticated):
            client.call("negative", 1)


def test_no_segment_outlives_a_client_or_a_server(serve):
    server, files = serve(), set(Path("/dev/shm").glob("*ndwire*"))
    code = "import ndwire, numpy, sys; c = ndwire.connect(sys.argv[1]); "
    code += "c.call('negative', numpy.ones(1 << 20)); print(flush=True); input()"
    line = [sys.executable, "-c", code, server.address]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert segments(process.pid) == segments(server.process.pid) > 0
        process.kill()
    eventually(lambda: not segments(server.process.pid))
    dropped = ndwire.connect(server.address)
    dropped.call("negative", LARGE)
    del dropped
    gc.collect()
    eventually(lambda: not segments(server.process.pid))
    with on_lane(server):
        count = segments(os.getpid())
        server.process.kill()
        eventually(lambda: segments(os.getpid()) < count)
    assert set(Path("/dev/shm").glob("*ndwire*")) == files


class ByHand:
    """A lane's client, written from `lane.proto` alone."""

    def __init__(self, server, same_host=True):
        self.raw = Raw(server.address)
        port = int(server.address.rpartition(":")[2])
        request = lane_pb2.OpenLaneRequest(port=port, same_host=same_host)
        self.rpc = lane_service_pb2_grpc.LaneServiceStub(self.raw.channel).OpenLane(request)
        self.offer = next(self.rpc)
        self.descriptors = []

    def dial(self):
        if not self.offer.unix_name:
            return socket.create_connection(("127.0.0.1", self.offer.tcp_port))
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(f"\0ndwire-{self.offer.unix_name.hex()}")
        return connection

    def __enter__(self):
        self.socket = self.dial()
        self.socket.sendall(hashlib.sha256(self.offer.secret + b"client").digest())
        greeting, self.descriptors, _, _ = socket.recv_fds(self.socket, 32, 1)
        assert greeting == hashlib.sha256(self.offer.secret + b"server").digest()
        return self

    def __exit__(self, *failure):
        self.socket.close()
        self.raw.channel.close()
        for descriptor in self.descriptors:
            os.close(descriptor)

    def read(self, size):
        return self.socket.recv(size, socket.MSG_WAITALL) if size else b""

    def receive(self):
        kind, _, size, _ = struct.unpack("<HHId", self.read(16))
        return lane_pb2.FrameKind.Name(kind).removeprefix("FRAME_KIND_"), self.read(size)

    def ask(self, kind, message, seconds=math.inf):
        data = message if isinstance(message, bytes) else message.SerializeToString()
        kind = lane_pb2.FrameKind.Value(f"FRAME_KIND_{kind}")
        self.socket.sendall(struct.pack("<HHId", kind, 0, len(data), seconds) + data)
        return self.receive()

    def negate(self, x, seconds=math.inf):
        request = run_pb2.CallRequest(op="negative", inputs={"x": operand(x)})
        return array(
            run_pb2.CallResponse.FromString(self.ask("CALL", request, seconds)[1]).outputs["out"]
        )


@pytest.mark.parametrize("same_host", [True, False])
def test_only_the_ticket_opens_a_lane(own, same_host):
    lane = ByHand(own, same_host)
    with lane.dial() as silent, lane.dial() as wrong:
        wrong.sendall(lane.offer.secret)
        assert wrong.recv(1) == b""
        with lane:
            assert (lane.negate(2), bool(lane.descriptors)) == (-2, same_host)
            with lane.dial() as second:
                second.sendall(hashlib.sha256(lane.offer.secret + b"client").digest())
                assert second.recv(1) == b""
        with ExitStack() as crowd:
            for _ in range(64):
                crowd.enter_context(lane.dial())
            silent.settimeout(2)
            assert silent.recv(1) == b""
            with ByHand(own, same_host) as later:
                assert later.negate(3) == -3


def test_a_client_sends_nothing_to_a_program_that_is_not_its_server():
    with socket.create_server(("127.0.0.1", 0)) as other:
        heard = []

        def answer():
            with other.accept()[0] as connection:
                connection.sendall(bytes(32))
                heard.append(connection.recv(99, socket.MSG_WAITALL))

        thread = threading.Thread(target=answer)
        thread.start()
        offered = lane_pb2.OpenLaneResponse(secret=b"QUIT\n", tcp_port=other.getsockname()[1])
        channel = Channel("127.0.0.1:1", 5, Credentials())
        assert dial.connect(offered, lane_pb2.OpenLaneRequest(port=1), channel, 5) is None
        thread.join()
    assert heard == [hashlib.sha256(b"QUIT\nclient").digest()]


def test_bad_frames_get_reasons(own):
    with ByHand(own) as lane:
        for kind in ("CALL", "OPEN_SESSION", "UPLOAD", "DOWNLOAD"):
            answer, status = lane.ask(kind, b"\xff")
            assert answer == "FAILURE"
            assert "not a valid" in status_pb2.Status.FromString(status).message
        assert [lane.negate(1, seconds) for seconds in (math.nan, -1, 1e300)] == [-1] * 3
    for header, message in (
        (struct.pack("<HHId", 99, 0, 0, 1), "no RPC starts with"),
        (struct.pack("<HHId", lane_pb2.FRAME_KIND_CALL, 0, 2**32 - 1, 1), "is longer than"),
        (struct.pack("<HHId", lane_pb2.FRAME_KIND_HEADERS, 0, 4097, 1), "headers are longer than"),
        (struct.pack("<HHId", lane_pb2.FRAME_KIND_HEADERS, 0, 1, 1) + b"\xff", "not a valid"),
        (struct.pack("<HHId", lane_pb2.FRAME_KIND_HEADERS, 0, 0, 1) * 2, "no RPC starts with"),
    ):
        with ByHand(own) as lane, fails("INVALID_ARGUMENT", "BAD_MESSAGE", message):
            lane.socket.sendall(header)
            next(lane.rpc)


def test_a_call_that_is_dropped_for_its_deadline_is_not_called_cancelled(own):
    own.client.functions.publish("late", lambda x: -x, (1.0,), batched=True)
    request = function_pb2.CallFunctionRequest(name="late", inputs={"x": operand(np.ones(3))})
    with ByHand(own) as lane:
        answer, status = lane.ask("CALL_FUNCTION", request, seconds=0)
    assert (answer, status_pb2.Status.FromString(status).code) == ("FAILURE", DEADLINE_EXCEEDED)


def test_a_segment_cannot_be_turned_against_the_server(own):
    with ByHand(own) as lane, ByHand(own) as other:
        (descriptor,), session = lane.descriptors, lane.raw.open()
        for size in (0, 1 << 30):
            with pytest.raises(PermissionError):
                os.ftruncate(descriptor, size)
        with pytest.raises(PermissionError):
            fcntl.fcntl(descriptor, 1033, 0x10)  # F_ADD_SEALS, F_SEAL_FUTURE_WRITE
        memory = mmap.mmap(descriptor, 4 * MIB)
        header = lane.raw.header(session, "uint8", [MIB])
        assert lane.ask("UPLOAD", header) == ("MESSAGE", b"")
        memory[:MIB] = b"\7" * MIB
        lane.socket.sendall(struct.pack("<I", MIB))
        lane.read(1)
        handle = session_pb2.UploadResponse.FromString(lane.receive()[1]).handle
        assert os.pread(other.descriptors[0], 4 * MIB, 0) == bytes(4 * MIB)
        # The tensor is the server's own copy.
        memory[:MIB] = b"\1" * MIB
        memory.madvise(mmap.MADV_REMOVE)
        assert (lane.raw.download(handle) == 7).all()
        # A length past its slot ends the lane, whose pages go although the client keeps them.
        lane.ask("UPLOAD", lane.raw.header(session, "uint8", [8 * MIB]))
        memory[:MIB] = b"\1" * MIB
        lane.socket.sendall(struct.pack("<I", 5 * MIB))
        assert lane.read(1) == b""
        eventually(lambda: os.fstat(descriptor).st_blocks == 0)
        assert other.negate(3) == -3
        lane.raw.close(session)
    eventually(lambda: own.worker().memory_used_bytes == 0)


def test_a_client_that_stalls_on_a_lane_is_cut_off(serve):
    server = serve("--stall-timeout=1s", "--lease=1s")
    handle = server.raw.upload(server.raw.open(), np.ones(8 * MIB))
    with ByHand(server) as uploader, ByHand(server, same_host=False) as reader:
        reader.ask("DOWNLOAD", session_pb2.DownloadRequest(handle=handle))
        uploader.ask("UPLOAD", uploader.raw.header(uploader.raw.open(), "uint8", [MIB]))
        eventually(lambda: server.worker().memory_used_bytes == 0)
    assert server.log.count("is cut off") == 2


def test_threads_that_share_a_sessions_lane_each_get_their_own_answers(own):
    def count(index):
        x = client.put(np.full(20_000 if index % 3 else 2, index))
        for step in range(1, 150):
            x = x + 1
            assert (x.numpy(timeout=20) == index + step).all()

    with ndwire.connect(own.address) as client, ThreadPoolExecutor(6) as threads:
        list(threads.map(count, range(6)))
