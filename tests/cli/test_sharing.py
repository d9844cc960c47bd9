"""Queues, holds and lists of GPUs."""

import signal
import socket
from contextlib import ExitStack

import msgspec
import pytest

import vrammon
from tests.support.machines import DGPU, DGPU2, NvidiaSmi, add_discrete
from tests.support.product import quick
from tests.support.standins import Ollama
from tests.support.waiting import eventually
from tests.support.world import World
from vrammon.control.messages import AskRoom
from vrammon.service.control_socket import MAX_QUEUED
from vrammon.settings import places
from vrammon.values.launches import Device, Request
from vrammon.values.text import GIB


def test_waiters_show_their_place_leave_when_killed_and_run_when_the_hold_ends(product, commands, card, launch):
    daemon = product.start(quick())
    holder, waiters = launch("--need", "16G", "--hold"), []
    assert holder.stdout.readline() == "0\n"
    for place in (1, 2, 3):
        waiters.append(launch("--need", "12G", "--wait", "1h"))
        assert waiters[-1].stderr.readline() == f"Number {place} in the queue, waiting for 12.0 GiB, held by sh\n"

    (gpu,), shown = commands.json("status")["gpus"], commands.words("status")
    assert [(each["who"], each["bytes"]) for each in gpu["waiting"]] == [("sh", 12 * GIB)] * 3
    assert "16.0 GiB reserved for launches and loads, which leaves 8.0 GiB" in shown
    assert "Waiting for room: 12.0 GiB sh has waited" in shown and "Number 3 in the queue" in shown
    assert commands.json("pick")["devices"][0]["available"] == gpu["available"] - gpu["reserved"] == 8 * GIB
    assert "reserved for: sh 16.0 GiB" in commands.run("pick", "--need", "9G").stderr

    for waiter, number, place in ((waiters[0], signal.SIGKILL, 2), (waiters[1], signal.SIGINT, 1)):
        waiter.send_signal(number)
        assert waiter.wait() == -number and waiters[2].stderr.readline().startswith(f"Number {place} in the queue")
    holder.stdin.close()
    assert waiters[2].stdout.readline() == "0\n" and daemon.gpu()["waiting"] == []


def test_a_waiter_queues_again_when_the_daemon_restarts_and_the_hold_stands(product, commands, card, launch):
    daemon = product.start(quick())
    holder = launch("--need", "16G", "--hold")
    holder.stdout.readline()
    waiter = launch("--need", "12G", "--wait", "1h")
    waiter.stderr.readline()
    daemon.stop()
    assert "reserved for: sh 16.0 GiB" in commands.run("pick", "--need", "9G").stderr
    daemon = product.start()
    eventually(lambda: daemon.gpu()["waiting"])
    assert daemon.gpu()["reserved"] == 16 * GIB
    holder.kill()
    assert waiter.stdout.readline() == "0\n"


def test_a_hold_that_a_stopped_daemon_left_ends_with_its_command(product, card, launch):
    daemon = product.start(quick())
    holder = launch("--need", "16G", "--hold")
    holder.stdout.readline()
    daemon.stop()
    waiter = launch("--need", "12G", "--wait", "1h")
    assert waiter.stderr.readline() == "Number 1 in the queue, waiting for 12.0 GiB, held by sh\n"
    holder.stdin.close()
    assert waiter.stdout.readline() == "0\n"


def test_a_waiter_is_told_when_it_is_only_behind_another():
    world = World(cards=2)
    world.take("game", 20)
    first = world.launch(20, gpus=[DGPU, DGPU2], count=2, wait_s=600)
    second = world.run(1).launch(1, 51, gpus=[DGPU2], wait_s=5)
    assert world.run(10) and first.progress == ["Number 1 in the queue, waiting for 20.0 GiB on each of 2 devices"]
    assert second.progress == ["Number 2 in the queue, behind job50"] and "There is room, but" in second.refusal


def test_a_wait_that_ends_between_the_room_and_its_receipt_is_granted():
    world = World()
    world.load("model", 10)
    launch = world.run(30).launch(20, wait_s=0.15)
    assert world.run(1).evicted == ["model"] and launch.granted


def test_a_size_that_no_device_has_is_refused_with_the_largest():
    world = World()
    refused = world.launch(40, wait_s=600)
    assert world.run(1) and refused.refusal.startswith("No device has 40.0 GiB available. The largest holds 24.0 GiB")


def test_without_a_daemon_a_launch_waits_for_the_counters_and_says_that_it_holds_nothing(product, card, launch):
    product.configure(quick())
    card.hold("game", 20)
    waiter = launch("--need", "12G", "--wait", "1h", "--hold")
    assert "nothing keeps this memory" in waiter.stderr.readline() and "waiting for 12.0" in waiter.stderr.readline()
    card.hold("game", 0)
    assert waiter.stdout.readline() == "0\n"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--need", "12G", "--wait", "300ms"), "true got no room in"),
        (("--need", "25G", "--wait", "1h"), "No device has 25.0 GiB"),
        (("--hold",), "--hold reserves what --need asks for"),
    ],
)
def test_a_wait_that_expires_or_is_hopeless_and_a_hold_of_nothing_are_125(product, card, options, cause):
    card.hold("game", 20)
    done = product.run("exec", *options, "--", "true")
    assert done.returncode == 125 and cause in done.stderr


def test_the_queue_is_served_oldest_first_and_for_longer_than_max_wait():
    world = World()
    world.take("game", 20)
    large, small = world.launch(20, 51, wait_s=7200, hold=True), world.run(1).launch(2, 52, wait_s=7200)
    assert not world.run(300).tickets[small.number].answer and small.progress[0].startswith("Number 2")
    world.take("game", 0)
    world.run(5)
    assert large.granted and small.granted


def test_a_wait_that_expires_is_an_event_and_evicts_nothing():
    world = World()
    world.load("model", 3)
    world.take("game", 18)
    ticket = world.launch(12, wait_s=60, who="train.py")
    (event,) = world.run(70).told("wait_expired")
    assert event.message.startswith("train.py got no room in 60 s") and not ticket.granted and not world.evicted


@pytest.mark.parametrize(("hold", "reserved"), [(False, 0), (True, 14)])
def test_a_hold_keeps_what_the_command_has_given_back_for_as_long_as_it_runs(hold, reserved):
    world = World()
    world.show("job", 50)
    ticket = world.launch(16, 50, hold=hold)
    for size in (16, 2):
        world.run(100).take("job", size)
    assert world.run(200).seen().reserved == reserved * GIB
    other = world.launch(12, 51)
    assert world.run(1).tickets[other.number].granted != hold
    world.end(ticket), world.end(other)
    assert world.run(1).seen().reserved == 0


def test_a_full_queue_refuses_one_more_and_leaves_room_for_other_commands(product, commands, card):
    card.hold("game", 20)
    daemon = product.start()
    device = Device(gpu=DGPU, vendor="amd", index=0, mask_index=0)
    ask = AskRoom(str(product.root), Request(devices=(device,), need=12 * GIB, launch=True, wait_s=600))
    with ExitStack() as waiters:
        for _ in range(MAX_QUEUED):
            waiter = waiters.enter_context(socket.socket(socket.AF_UNIX))
            waiter.connect(str(places.user_socket()))
            waiter.sendall(msgspec.json.encode(ask) + b"\n")
        eventually(lambda: len(daemon.gpu()["waiting"]) == MAX_QUEUED)
        with pytest.raises(MemoryError, match="the queue is full"), vrammon.reserve("1GiB", wait=60, root=product.root):
            pass
        assert "95 more are waiting" in commands.out("status")


class TestLists:
    @pytest.fixture(autouse=True)
    def four_gpus(self, machine):
        for index, used in enumerate((0, 0, 6, 12)):
            add_discrete(machine, f"0000:1{index}:00.0", used=used)

    @pytest.mark.parametrize(
        ("options", "picked"),
        [
            (("--gpu", "2", "--gpu", "3"), "2,3"),
            (("--gpu", "3,0"), "3,0"),
            (("--gpu", "3, 11:00.0", "--gpu", "0", "--count", "3"), "3,1,0"),
            (("--gpu", "auto", "--count", "2"), "0,1"),
        ],
    )
    def test_a_list_is_all_of_them_in_that_order(self, commands, options, picked):
        assert commands.out("pick", *options) == picked

    def test_exec_sets_the_mask_in_that_order(self, launch):
        assert launch("--gpu", "3,0", "--need", "10G").stdout.readline() == "3,0\n"

    @pytest.mark.parametrize(
        ("options", "status", "cause"),
        [
            (("--gpu", "0,3", "--need", "16G"), 1, "Fewer than 2 devices have 16.0 GiB available."),
            (("--count", "3", "--need", "40G"), 1, "Fewer than 3 devices have 40.0 GiB available."),
            (("--gpu", "1,11:00.0"), 2, "named twice"),
            (("--gpu", "0,9"), 2, "There is no GPU 9 here"),
            (("--gpu", ""), 2, "empty name"),
            (("--gpu", "0,1", "--count", "3"), 2, "--count is 3"),
        ],
    )
    def test_a_list_that_cannot_be_had_whole_is_refused(self, commands, options, status, cause):
        done = commands.run("pick", *options)
        assert (done.returncode, done.stdout) == (status, "") and cause in done.stderr

    def test_vendors_do_not_mix(self, commands, machine):
        NvidiaSmi(machine).add()
        assert commands.run("pick", "--gpu", "10:00.0,01:00.0").returncode == 2


class TestReserve:
    def test_it_makes_room_and_keeps_it_for_as_long_as_its_block_lasts(self, product, commands, card, standins):
        server = standins.start(Ollama, card)
        server.load("model", 12)
        daemon = product.start(quick(servers=[server.entry()]))
        with pytest.raises(KeyError), vrammon.reserve("16GiB", root=product.root) as gpu:
            assert (gpu.id, gpu.available, gpu.reserved, server.unloaded) == (DGPU, 24 * GIB, 16 * GIB, ["model"])
            assert commands.run("pick", "--need", "12G").returncode == 1
            with (
                pytest.raises(MemoryError, match="got no room"),
                vrammon.reserve(12 * GIB, wait=0.2, root=product.root),
            ):
                pass
            raise KeyError
        assert daemon.gpu()["reserved"] == 0

    def test_without_a_daemon_it_makes_room_and_warns(self, product, machine, card, standins, caplog):
        add_discrete(machine, DGPU2)
        server = standins.start(Ollama, card)
        server.load("model", 12)
        product.configure({"servers": [server.entry(gpus=[DGPU])]})
        with vrammon.reserve(16 * GIB, gpu=0, wait="1m", root=product.root) as gpu:
            assert (gpu.id, gpu.available) == (DGPU, 24 * GIB)
        assert "nothing keeps this memory" in caplog.text

    @pytest.mark.parametrize(
        "options",
        [
            *({"size": "16"}, {"size": -1}, {"gpu": 5}, {"gpu": "0,1"}, {"wait": "soon"}, {"wait": -1}),
            *({"size": None}, {"size": float("inf")}, {"wait": True}, {"root": "/no/such/root"}),
        ],
    )
    def test_a_bad_argument_is_a_value_error(self, product, card, options):
        with pytest.raises(ValueError), vrammon.reserve(**{"size": "1GiB", "root": product.root} | options):
            pass
