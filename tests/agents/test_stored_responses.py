"""Stored responses, on a server and through a gateway with several replicas."""

import json
import signal
import tracemalloc

import openai
import pytest
from aiohttp import web
from openai.types.responses import ResponseStreamEvent
from support.agents import ADD, WEATHER, for_responses, user
from support.endpoints import DROP, event
from support.gateways import Backend, Gateway
from support.sdk_replies import check
from support.servers import INSTANT, RESPONSES, Server, eventually
from support.specs import model_spec
from valkey import Valkey

from tokenmill.errors import InvalidRequestError, SettingsError
from tokenmill.protocol.response_store import Item, ResponseStore
from tokenmill.settings import ServeSettings
from tokenmill.sizing.host import Allowance
from tokenmill.sizing.memory import MIB, plan_memory

pytestmark = pytest.mark.slow

TOOLS = [for_responses(ADD), for_responses(WEATHER)]
IGNORED = "X-Tokenmill-Ignored-Fields"


class TestTheStore:
    def save(self, store, tenant, name, size=1000, before=()):
        items = [*before, Item(f"{name} ".encode().ljust(size), id=f"msg_{name}")]
        assert store.save(tenant, name, b"{}", items)
        return items

    def has(self, store, tenant, name):
        try:
            return bool(store.response(tenant, name))
        except InvalidRequestError:
            return False

    def test_a_response_expires_but_its_items_last_while_a_later_one_holds_them(self):
        now = [0]
        store = ResponseStore(1 << 20, 100, lambda: now[0])
        first = self.save(store, "ada", "a")
        now[0] = 60
        self.save(store, "ada", "b", before=first)
        now[0] = 100
        assert (self.has(store, "ada", "a"), store.item("ada", "msg_a", "id")) == (False, first[0])
        now[0] = 160
        assert (self.has(store, "ada", "b"), store.num_bytes) == (False, 0)

    def test_a_flood_pushes_out_only_its_own_tenants_oldest(self):
        store = ResponseStore(50_000, 100)
        self.save(store, "ada", "mine")
        for number in range(100):
            self.save(store, "eve", str(number))
            assert store.num_bytes <= 50_000
        assert [self.has(store, *each) for each in (("ada", "mine"), ("eve", "0"), ("eve", "99"))] == [
            True,
            False,
            True,
        ]
        assert not store.save("eve", "huge", b"{}", [Item(bytes(50_000))])
        assert self.has(store, "eve", "99")

    def test_turns_share_their_history(self):
        store = ResponseStore(1 << 30, 100)
        items = []
        for number in range(50):
            copies = [Item(bytes(bytearray(item.data)), item.id) for item in items]
            items = self.save(store, "ada", str(number), 10_000, before=copies)
        assert store.num_bytes < 50 * 12_000
        assert store.response("ada", "49").items[0] is store.response("ada", "0").items[0]

    @pytest.mark.parametrize("num_tenants", [1, 500])
    def test_it_holds_no_more_memory_than_it_counts(self, num_tenants):
        tracemalloc.start()
        try:
            store = ResponseStore(1 << 30, 100)
            for number in range(500):
                items = [Item(b"%d %d" % (number, index), f"msg_{number:032}_{index}") for index in range(4)]
                store.save(str(number % num_tenants), f"resp_{number:032}", b"{}", items)
            held, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert held < store.num_bytes

    def test_an_id_that_two_items_have_is_refused(self):
        store = ResponseStore(1 << 20, 100)
        for name in "ab":
            store.save("ada", name, b"{}", [Item(name.encode(), "msg_1")])
        with pytest.raises(InvalidRequestError, match="several items"):
            store.item("ada", "msg_1", "id")


@pytest.fixture(scope="module")
def two_keys(qwen, script, tmp_path_factory):
    flags = (*INSTANT, "--api-key", "other", "--max-body-bytes", "64KiB", "--response-store-bytes", "60000")
    with Server(qwen, tmp_path_factory.mktemp("server"), *flags, script=script, key="secret") as running:
        running.other_key = "other"
        yield running


@pytest.fixture(scope="module", params=["server", "gateway", "translating"])
def front(request, server, two_keys, tmp_path_factory):
    if request.param == "server":
        yield two_keys
        return
    main = {"api_key": {"env": "KEY"}} | ({"apis": "chat"} if request.param == "translating" else {})
    settings = {"max_body_bytes": "64KiB", "responses": {"max_bytes": 60000}}
    folder = tmp_path_factory.mktemp("gateway")
    with Gateway(folder, server, two_keys, main=main, settings=settings, env={"KEY": "secret"}) as running:
        running.lock()
        running.other_key = running.new_key("eve")
        yield running


def create(front, stream, **fields):
    responses = front.sdk().responses
    if not stream:
        return responses.create(model="tiny", **fields)
    events = list(responses.create(model="tiny", stream=True, **fields))
    assert len({(each.response.id, each.response.store) for each in events if hasattr(each, "response")}) == 1
    return events[-1].response


def results(response):
    calls = [item for item in response.output if item.type == "function_call"]
    return [{"type": "function_call_output", "call_id": call.call_id, "output": "RESULT-A"} for call in calls]


@pytest.mark.parametrize("stream", [False, True])
def test_both_ways_to_refer_give_the_prompt_of_the_whole_conversation(front, stream):
    first = create(front, stream, input="two sums", tools=TOOLS, instructions="Only for this turn.")
    references = [{"type": "item_reference", "id": first.output[0].id}, *({"id": each.id} for each in first.output[1:])]
    whole = create(front, stream, input=[user("two sums"), *first.output, *results(first)], tools=TOOLS, store=False)
    chained = create(front, stream, input=results(first), previous_response_id=first.id, tools=TOOLS)
    referring = create(front, stream, input=[user("two sums"), *references, *results(first)], tools=TOOLS)
    assert chained.usage.input_tokens == referring.usage.input_tokens == whole.usage.input_tokens
    assert (chained.output[-1].name, chained.previous_response_id) == ("weather", first.id)
    assert (first.store, whole.store) == (True, False)

    third = create(front, stream, input=results(chained), previous_response_id=chained.id, tools=TOOLS)
    history = [user("two sums"), *first.output, *results(first), *chained.output, *results(chained)]
    assert third.usage.input_tokens == create(front, stream, input=history, tools=TOOLS).usage.input_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_is_fetched_until_it_is_deleted(front, stream):
    responses = front.sdk().responses
    made = create(front, stream, input="a poem")
    assert responses.retrieve(made.id) == made
    assert front.request(f"{RESPONSES}/{made.id}?stream=true").json["error"]["param"] == "stream"
    responses.delete(made.id)
    for forgotten in (made, create(front, stream, input="a poem", store=False)):
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(forgotten.id)
        with pytest.raises(openai.NotFoundError, match="No stored item"):
            create(front, stream, input=[{"id": forgotten.output[0].id}])
        with pytest.raises(openai.BadRequestError, match="previous_response_id: No stored response"):
            create(front, stream, input="x", previous_response_id=forgotten.id)


def test_to_another_tenant_it_does_not_exist(front):
    made = create(front, False, input="a poem")
    path = f"{RESPONSES}/{made.id}"
    tries = [
        (path, None, "GET"),
        (path, None, "DELETE"),
        (RESPONSES, {"input": "x", "previous_response_id": made.id}, "POST"),
        (RESPONSES, {"input": [{"id": made.output[0].id}]}, "POST"),
    ]
    other = {"Authorization": f"Bearer {front.other_key}"}
    assert [front.request(url, body, other, method).status for url, body, method in tries] == [404, 404, 400, 404]
    assert {front.request(url, body, {}, method).status for url, body, method in tries} == {401}
    assert front.request(path).status == 200


def test_a_request_id_that_is_used_twice_gives_two_responses(front):
    headers = {"X-Request-Id": "same"}
    made = [create(front, False, input=text, extra_headers=headers) for text in ("a poem", "ponder")]
    assert [front.sdk().responses.retrieve(each.id) for each in made] == made
    assert front.request(f"/v1/requests/{made[1].id}").status == 200


def test_references_cannot_outgrow_the_limit_on_a_body(front):
    made = create(front, False, input="long ones", tools=TOOLS)
    reply = front.request(RESPONSES, {"input": [{"id": made.output[0].id}] * 500})
    assert (reply.status, "stored items" in reply.text) == (413, True)


def test_what_is_too_large_to_store_is_answered_and_says_so(front):
    reply = front.request(RESPONSES, {"input": "a poem" + " " * 61_000, "store": True, "max_output_tokens": 1})
    assert (reply.json["store"], reply.headers[IGNORED]) == (False, "store")


def test_a_call_that_was_cut_short_is_not_replayed(front):
    cut = create(front, True, input="one sum", tools=TOOLS, max_output_tokens=40)
    kept = [item for item in cut.output if item.type != "function_call"]
    assert len(kept) < len(cut.output)
    chained = create(front, False, input="a poem", previous_response_id=cut.id)
    whole = create(front, False, input=[user("one sum"), *kept, user("a poem")])
    assert chained.usage.input_tokens == whole.usage.input_tokens


def check_is_off(front):
    reply = front.request(RESPONSES, {"input": "a poem", "store": True})
    assert (reply.json["store"], reply.headers[IGNORED]) == (False, "store")
    refusal = front.request(RESPONSES, {"input": "x", "previous_response_id": reply.json["id"]})
    assert (refusal.status, "turned stored responses off" in refusal.text) == (400, True)


def test_the_operator_turns_it_off_on_a_server(serve):
    check_is_off(serve(*INSTANT, "--no-store-responses", script=[{"text": "hi"}]))


def test_replicas_store_nothing_and_a_reload_turns_the_gateways_store_off(gateway, server):
    front = gateway(server, main={"api_key": {"env": "KEY"}}, env={"KEY": "secret"})
    path = f"{RESPONSES}/{create(front, False, input='a poem').id}"
    assert (front.request(path).status, server.request(path).status) == (200, 404)
    front.fleet["gateway"]["responses"] = {"store": False}
    front.reload()
    assert front.request(path).status == 404
    check_is_off(front)


def test_a_larger_store_comes_out_of_the_memory_plan():
    def overhead(**given):
        settings = ServeSettings.parse({"model": "m", **given})
        return plan_memory(
            model_spec(4, 256, 512, 4, 4, 64, 1000), MIB, settings, Allowance(4096 * MIB, ""), 1
        ).overhead

    assert overhead(response_store_bytes="132MiB") == overhead() + 100 * MIB
    with pytest.raises(SettingsError, match="a lower --response-store-bytes"):
        overhead(response_store_bytes="4GiB")


def test_gateways_with_one_valkey_find_each_others_responses(gateway, server, valkey, tmp_path):
    options = {"main": {"api_key": {"env": "KEY"}}, "env": valkey.env | {"KEY": "secret"}}
    one, two = (gateway(server, settings={"store": valkey.store}, **options) for _ in range(2))
    own = {"Authorization": f"Bearer {one.lock()}"}
    other = {"Authorization": f"Bearer {two.new_key('eve')}"}
    with Valkey.from_url(valkey.store["valkey"], password=valkey.env["VALKEY_PASSWORD"]) as client:
        # They subscribe again by themselves.
        eventually(lambda: len(client.pubsub_channels()) == 3)
        client.client_kill_filter(_type="pubsub")
        eventually(lambda: len(client.pubsub_channels()) == 3)

    first = create(one, True, input="two sums", tools=TOOLS)
    path = f"{RESPONSES}/{first.id}"
    references = [{"id": item.id} for item in first.output]
    referring = {"input": [user("two sums"), *references, *results(first)], "tools": TOOLS, "store": False}
    chained = {"input": results(first), "previous_response_id": first.id, "tools": TOOLS}
    tries = [(RESPONSES, referring, "POST"), (RESPONSES, chained, "POST"), (path, None, "GET"), (path, None, "DELETE")]
    assert [two.request(url, body, other, method).status for url, body, method in tries] == [404, 400, 404, 404]
    num_tokens = one.request(RESPONSES, chained).json["usage"]["input_tokens"]
    for body in (referring, chained):
        assert two.request(RESPONSES, body, own).json["usage"]["input_tokens"] == num_tokens
    assert two.request(path, headers=own).json == one.request(path).json

    one.process.send_signal(signal.SIGSTOP)
    try:
        assert two.request(f"{RESPONSES}/resp_unknown", headers=own, method="DELETE").status == 503
    finally:
        one.process.send_signal(signal.SIGCONT)
    assert two.request(path, headers=own, method="DELETE").status == 200
    assert one.request(path).status == two.request(path, headers=own).status == 404

    valkey.stop()
    on_disk = b"".join(file.read_bytes() for file in (tmp_path / "appendonlydir").iterdir())
    assert (b"tokenmill:key" in on_disk, b"two sums" in on_disk) == (True, False)
    two.stop()


class OtherEngine(Backend):
    """It has the Responses API, stores nothing, and gives every response the same id."""

    def __init__(self, is_broken=False):
        super().__init__(lambda *_: [event({"content": "so"}), DROP], apis=("chat/completions", "responses"))
        self.is_broken = is_broken
        self.bodies = []

    async def _handle(self, request):
        if request.path != RESPONSES:
            return await super()._handle(request)
        self.bodies.append(await request.json())
        part = {"type": "output_text", "text": "fine"}
        response = {"id": "resp_1", "status": "completed"}
        response["output"] = [{"id": f"msg_{id(self.bodies[-1])}", "role": "assistant", "content": [part]}]
        if not self.bodies[-1].get("stream"):
            return web.json_response(response)
        delta = {"type": "response.output_text.delta", "delta": json.dumps({"response": {}})}
        end = DROP if self.is_broken else {"type": "response.completed", "response": response}
        return await self._play(request, [delta, end])


@pytest.mark.parametrize("stream", [False, True])
def test_a_conversation_moves_to_another_engines_replica_when_its_own_is_gone(gateway, stream):
    with OtherEngine() as staying:
        with OtherEngine() as leaving:
            front = gateway(leaving)
            first = create(front, stream, input="one", extra_body={"model": "mock"})
        front.fleet["deployments"]["main"]["endpoints"] = [staying.url]
        front.reload()
        second = create(front, stream, input="two", previous_response_id=first.id, extra_body={"model": "mock"})
    [sent] = staying.bodies
    assert (sent["store"], "previous_response_id" in sent, first.id != second.id) == (False, False, True)
    assert [item["role"] for item in sent["input"]] == ["user", "assistant", "user"]
    assert [item["content"] for item in sent["input"][::2]] == ["one", "two"]


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_a_stream_that_fails_at_the_gateway_is_valid_and_not_stored(gateway, api):
    with OtherEngine(is_broken=True) as backend:
        front = gateway(backend, main={"apis": api})
        events = front.request(RESPONSES, {"input": "x", "stream": True}).events
    failed = check(ResponseStreamEvent, events[-1]).response
    assert (failed.status, failed.store, front.request(f"{RESPONSES}/{failed.id}").status) == ("failed", False, 404)
