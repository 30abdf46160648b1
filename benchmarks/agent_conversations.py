"""Tool-using conversations for measuring drafts. They are model-written.

The suffix drafter's constants were chosen on `TUNING`. `HELD_OUT` has other agents and tools, and is only measured.
"""

import json
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]
Turn = tuple[str, Json]
"""What the user says, and what a tool then returns."""

_MAX_REQUESTS_PER_TURN = 2


@dataclass(frozen=True)
class Agent:
    instructions: str
    tools: list[Json]
    conversations: list[list[Turn]]

    def converse(self, turns: list[Turn]) -> Generator[Json, Json, None]:
        """Yields each request's body, and is sent the assistant's message."""
        messages: list[Json] = [{"role": "system", "content": self.instructions}]
        for text, result in turns:
            messages.append({"role": "user", "content": text})
            for _ in range(_MAX_REQUESTS_PER_TURN):
                message = yield {"messages": list(messages), "tools": self.tools, "max_tokens": 120, "temperature": 0}
                messages.append(message)
                if not message.get("tool_calls"):
                    break
                for call in message["tool_calls"]:
                    messages.append({"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result)})


def _tool(name: str, description: str, /, **types: str) -> Json:
    properties = {key: {"type": kind} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


_HELPDESK = Agent(
    instructions="You are the IT helpdesk's assistant. Use the tools, then tell the user the outcome.",
    tools=[
        _tool("get_account", "Look up an employee's account.", username="string"),
        _tool("reset_password", "Send a password reset link.", username="string", channel="string"),
        _tool("create_ticket", "Open a support ticket.", title="string", priority="string", team="string"),
    ],
    conversations=[
        [
            ("I can't log in. Check the account mnovak.", {"status": "locked", "failed_logins": 6}),
            ("Reset the password, by SMS please.", {"sent": True, "expires_in_minutes": 30}),
        ],
        [
            ("The third floor printer jams. Open a low priority ticket for facilities.", {"ticket": "IT-4471"}),
            ("Also, is the account tbrandt still active?", {"status": "active", "failed_logins": 0}),
        ],
        [
            ("Send a reset link to okeita by email.", {"sent": True, "expires_in_minutes": 60}),
            ("Her VPN drops hourly too. File a high priority ticket with networking.", {"ticket": "IT-4478"}),
        ],
        [
            ("What's the state of the account lchen?", {"status": "disabled", "failed_logins": 1}),
            ("He's back from leave. Open a medium ticket for identity to enable it.", {"ticket": "IT-4502"}),
        ],
        [
            ("Look up rgupta, she says that she's locked out.", {"status": "locked", "failed_logins": 9}),
            ("Email her a password reset.", {"sent": False, "error": "mailbox is full"}),
        ],
    ],
)
_TRAVEL = Agent(
    instructions="You book business travel. Use the tools, then tell the traveller the outcome.",
    tools=[
        _tool("search_flights", "Find the cheapest flight.", origin="string", destination="string", date="string"),
        _tool("book_flight", "Book a flight.", flight_number="string", passenger_name="string"),
        _tool("search_hotels", "Find the best hotel.", city="string", check_in="string", nights="integer"),
    ],
    conversations=[
        [
            ("Find a flight from Oslo to Madrid on 2026-03-04.", {"flight": "IB3311", "departs": "07:40", "eur": 184}),
            ("Book it for Ingrid Dahl.", {"status": "confirmed", "reference": "QX7R2M"}),
        ],
        [
            ("I need a hotel in Lyon from 2026-04-12, three nights.", {"hotel": "Le Quai", "eur_per_night": 121}),
            ("And a flight there from Dublin that day.", {"flight": "EI552", "departs": "11:15", "eur": 97}),
        ],
        [
            ("Any flights Vienna to Athens on 2026-05-20?", {"flight": "OS801", "departs": "09:25", "eur": 143}),
            ("Good. The passenger is Felix Hofer.", {"status": "waitlisted", "reference": "LD90PA"}),
        ],
        [
            ("Put Amara Obi on flight KL1009.", {"status": "confirmed", "reference": "ZT44HB"}),
            ("She needs two nights in London from 2026-02-09.", {"hotel": "The Wharf", "eur_per_night": 205}),
        ],
    ],
)
_SHOP = Agent(
    instructions="You are an online shop's support agent. Use the tools, then tell the customer the outcome.",
    tools=[
        _tool("get_order", "Look up an order.", order_id="string"),
        _tool("issue_refund", "Refund part or all of an order.", order_id="string", amount="number", reason="string"),
        _tool("change_address", "Change where an order goes.", order_id="string", street="string", city="string"),
    ],
    conversations=[
        [
            ("Where is my order A-20931?", {"status": "shipped", "carrier": "DHL", "arrives": "June 3"}),
            ("That's too late. Refund the 12.50 that I paid for express.", {"refund_id": "R-771", "days": 5}),
        ],
        [
            ("I moved. Send order A-21407 to 18 Mill Lane, Leeds.", {"updated": True}),
            ("When will it get here?", {"status": "packed", "carrier": "UPS", "arrives": "June 9"}),
        ],
        [
            ("The mug in order A-19852 came broken. I want my 14.99 back.", {"refund_id": "R-802", "days": 3}),
            ("Please check on A-21533 as well.", {"status": "delayed", "carrier": "DHL", "arrives": "June 17"}),
        ],
        [
            ("Has A-22018 left the warehouse?", {"status": "packed", "carrier": "FedEx", "arrives": "June 11"}),
            ("Then deliver it to my office, 240 King Street, Bristol.", {"updated": True}),
        ],
        [
            ("Can you track A-20466 for me?", {"status": "lost", "carrier": "UPS", "arrives": None}),
            ("Lost? Refund all 89.00 then.", {"refund_id": "R-845", "days": 5}),
        ],
        [
            ("Order A-22190 should go to 7 Harbour Road, Cork.", {"updated": False, "error": "already shipped"}),
            ("Oh. Where is it now?", {"status": "shipped", "carrier": "An Post", "arrives": "June 6"}),
        ],
    ],
)
_ON_CALL = Agent(
    instructions="You help the engineer on call. Use the tools, then report what you found or did.",
    tools=[
        _tool("get_health", "Get a service's health.", service="string", environment="string"),
        _tool("search_logs", "Search a service's recent logs.", service="string", query="string", minutes="integer"),
        _tool("scale_service", "Set a service's replicas.", service="string", environment="string", replicas="integer"),
    ],
    conversations=[
        [
            ("How is checkout doing in production?", {"state": "degraded", "error_rate": 0.07, "replicas": 4}),
            ("Search its last 15 minutes of logs for timeout.", {"matches": 212, "last": "upstream timeout"}),
        ],
        [
            ("Scale search to 8 replicas in production.", {"previous": 5, "current": 8}),
            ("Is it healthy now?", {"state": "healthy", "error_rate": 0.001, "replicas": 8}),
        ],
        [
            ("Any OOMKilled in billing's logs in the past 60 minutes?", {"matches": 3, "last": "worker-2 OOMKilled"}),
            ("Take it to 6 replicas in production.", {"previous": 3, "current": 6}),
        ],
        [
            ("Check auth on staging.", {"state": "down", "error_rate": 1.0, "replicas": 0}),
            ("Bring it up to 2 replicas.", {"previous": 0, "current": 2}),
        ],
        [
            ("Users say that mailer is slow in production.", {"state": "degraded", "error_rate": 0.02, "replicas": 2}),
            ("Look for refused in its logs, last 30 minutes.", {"matches": 0, "last": None}),
        ],
        [
            ("Grep the gateway logs for 502 over 10 minutes.", {"matches": 47, "last": "502 from inventory"}),
            ("So check inventory in production.", {"state": "degraded", "error_rate": 0.11, "replicas": 3}),
        ],
    ],
)
TUNING = [_HELPDESK, _TRAVEL]
HELD_OUT = [_SHOP, _ON_CALL]
