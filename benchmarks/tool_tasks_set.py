"""The tasks of the tool benchmark. The tasks and their right calls are model-labelled."""

from dataclasses import dataclass
from functools import partial

from benchmarks.tool_tasks_tools import Call, Edit, Has, Verbatim


@dataclass(frozen=True)
class Task:
    """`calls` may come in any order, in one turn or in several."""

    name: str
    kind: str
    tools: str
    prompt: str
    calls: tuple[Call, ...]


TASKS: list[Task] = []


def _add(kind: str, tools: str, name: str, prompt: str, *calls: Call) -> None:
    TASKS.append(Task(name, kind, tools, prompt, calls))


def _append(name: str, path: str, old: str, line: str) -> None:
    prompt = f"Edit {path}. Replace this text:\n\n{old}\n\nwith this text:\n\n{old}\n{line}"
    _add("long text", "files", name, prompt, Edit(path, old, f"{old}\n{line}"))


def _change(name: str, path: str, text: str, old: str, new: str) -> None:
    prompt = f"{path} holds:\n\n{text}\n\nEdit it: replace `{old}` with `{new}`."
    _add("long text", "files", name, prompt, Edit(path, text, text.replace(old, new)))


def _write(name: str, path: str, text: str) -> None:
    prompt = f"Create the file {path} with exactly this content:\n\n{text}"
    _add("long text", "files", name, prompt, Call("write_file", path=path, content=Verbatim(text)))


_POLICY = (
    "Visitors sign in at the front desk and wear a badge at all times. A host meets each visitor "
    "in the lobby and stays with them until they leave. Photographs are not allowed in the "
    "workshop or in the server room. Deliveries go to the side door between eight and four, and "
    "the driver waits until someone has counted the boxes. The last person to leave in the "
    "evening closes the windows, turns off the coffee machine and sets the alarm. Lost badges are "
    "reported on the same day, so that they can be blocked. In a fire, everyone walks to the car "
    "park and waits there for the roll call."
)
_MEAN = 'def mean(values):\n    if not values:\n        raise ValueError("no values")'
_STEPS = "1. Stop the service.\n2. Copy the database to the backup disk.\n3. Run the migration."
_INI = "[server]\nhost = localhost\nport = 8080\nworkers = 4\n\n[log]\nlevel = info"
_ROWS = "\n".join(["day,open,close", *(f"{day},09:00,17:00" for day in range(1, 9))])

_append("policy", "policy.txt", _POLICY, "Dogs are welcome on Fridays.")
_append("function", "stats.py", _MEAN, "    return sum(values) / len(values)")
_append("steps", "upgrade.md", _STEPS, "4. Start the service.")
_change("port", "app.ini", _INI, "port = 8080", "port = 9090")
_change("raise", "stats.py", _MEAN, 'raise ValueError("no values")', "return 0.0")
_write("rows", "hours.csv", _ROWS)
_write("json", "user.json", '{"name": "Zoë", "tags": ["a", "b"], "admin": false}')
_write("markup", "note.html", '<p class="note">Use <b>two</b> spaces &amp; no tabs.</p>')

weather, convert = partial(Call, "get_weather"), partial(Call, "convert")
email, event = partial(Call, "send_email"), partial(Call, "add_event")
contact, search = partial(Call, "find_contact"), partial(Call, "search_products")
order, track = partial(Call, "get_order"), partial(Call, "track_parcel")
read, place = partial(Call, "read_file"), partial(Call, "place_order")
RAIN = '{"sky": "rain", "temperature": 7}'

# fmt: off
add = partial(_add, "reasoning", "travel")
add("think-rain", "Is it raining in Oslo?", weather(city=Has("Oslo")))
add("think-coat", "Do I need a coat in Lima today?", weather(city=Has("Lima")))
add("think-money", "Convert 30 EUR to USD.", convert(amount=30, source="EUR", target="USD"))

add = partial(_add, "several calls", "office")
add("mail-priya", "Look up Priya's address, then email her: The build is green.",
    contact("p.nair@example.com", name=Has("Priya")),
    email(to="p.nair@example.com", body=Has("build is green"), free="subject"))
add("mail-tom", "Find Tom Berg's email address and send him the message 'Lunch is at one'.",
    contact("tb77@example.org", name=Has("Tom")),
    email(to="tb77@example.org", body=Has("lunch is at one"), free="subject"))
add("two-contacts", "Look up the addresses of Ana and of Wei.",
    contact("ana@example.com", name="Ana"), contact("wei@example.com", name="Wei"))
add("event-mail", "Add the event Retro on 2027-02-05, then email li@example.com: Retro is booked.",
    event(title=Has("Retro"), date="2027-02-05"),
    email(to="li@example.com", body=Has("booked"), free="subject"))
add = partial(_add, "several calls", "shop")
add("order-track", "Get order A-1041, then track its parcel.",
    order('{"tracking_code": "ZX9921"}', order_id="A-1041"), track(tracking_code="ZX9921"))
add("where-parcel", "Where is the parcel of my order B-77? Look the order up first.",
    order('{"status": "sent", "tracking_code": "QP-310"}', order_id="B-77"),
    track(tracking_code="QP-310"))
add("search-buy", "Search for a kettle, then order 2 of the one you find.",
    search('[{"sku": "KT-5", "name": "Steel kettle"}]', free="limit", query=Has("kettle")),
    place(items=[{"sku": "KT-5", "quantity": 2}]))
add("two-orders", "Show me the orders C-1 and C-2.",
    order('{"status": "paid"}', order_id="C-1"), order('{"status": "sent"}', order_id="C-2"))
add = partial(_add, "several calls", "travel")
add("here-weather", "Find out which city I am in, then get the weather there.",
    Call("get_location", "Tartu"), weather(city=Has("Tartu")))
add("three-cities", "Get the weather in Rome, Cairo and Quito.",
    *(weather(RAIN, city=Has(city)) for city in ("Rome", "Cairo", "Quito")))
add("weather-money", "Get the weather in Tokyo, and convert 200 USD to JPY.",
    weather(RAIN, city=Has("Tokyo")), convert("29800", amount=200, source="USD", target="JPY"))
add("two-hops", "Convert 50 GBP to EUR. Then convert the result from EUR to CHF.",
    convert("58.5", amount=50, source="GBP", target="EUR"),
    convert(amount=58.5, source="EUR", target="CHF"))
add = partial(_add, "several calls", "files")
add("copy", "Read a.txt, then write what it holds to b.txt.",
    read("Meet at the north gate.", path="a.txt"),
    Call("write_file", path="b.txt", content=Verbatim("Meet at the north gate.")))
add("follow", "Read index.txt. It names another file. Read that one too.",
    read("See plans/q3.txt", path="index.txt"), read(path="plans/q3.txt"))

add = partial(_add, "optional arguments", "office")
add("subject", "Email bo@example.com with the subject Invoice and the body: It is paid.",
    email(to="bo@example.com", subject="Invoice", body=Has("it is paid")))
add("subject-first", "Subject: Outage. Send it to ops@example.com, saying: The site is down.",
    email(to="ops@example.com", subject="Outage", body=Has("site is down")))
add("urgent", "Send an urgent email to sam@example.com, subject Keys, body: Call me.",
    email(to="sam@example.com", subject="Keys", body=Has("call me"), urgent=True))
add("cc", "Email a@example.com, cc b@example.com and c@example.com, subject Plan, body: Agreed.",
    email(to="a@example.com", cc=["b@example.com", "c@example.com"], subject="Plan",
          body=Has("agreed")))
add("room-minutes", "Book room Oak for 30 minutes on 2027-03-04, with the title Standup.",
    event(title="Standup", date="2027-03-04", room=Has("Oak"), minutes=30))
add("hours", "Add a two-hour event called Training on 9 May 2027.",
    event(title="Training", date="2027-05-09", minutes=120))
add("room", "Add the event Demo on 2027-06-01 in room B2.",
    event(title="Demo", date="2027-06-01", room=Has("B2")))
add = partial(_add, "optional arguments", "shop")
add("limit-offset", "Search for lamps with limit 5 and offset 20.",
    search(query=Has("lamp"), limit=5, offset=20))
add("skip", "Show 3 desks, skipping the first 6.", search(query=Has("desk"), limit=3, offset=6))
add("price", "Find mugs that cost at most 12.50.", search(query=Has("mug"), max_price=12.5))
add("price-limit", "With a maximum price of 80, search for chairs. Give me 4 results.",
    search(query=Has("chair"), max_price=80, limit=4))
add("all-three", "Search for rugs: max price 200, limit 2, offset 8.",
    search(query=Has("rug"), max_price=200, limit=2, offset=8))
add = partial(_add, "optional arguments", "travel")
add("fahrenheit", "In Fahrenheit, how warm is it in Austin?",
    weather(city=Has("Austin"), unit="fahrenheit"))
add("no-unit", "What is the weather in Madrid?", weather(city=Has("Madrid")))

add = partial(_add, "one call", "office")
add("contact", "What is Maria Silva's email address?", contact(name="Maria Silva"))
add("accents", "Look up the contact Søren Østergård.", contact(name="Søren Østergård"))
add("event", "Put Dentist in my calendar for 2027-01-15.",
    event(title=Has("Dentist"), date="2027-01-15"))
add("quotes", 'Email jo@example.com this exact body: She said "yes" twice.',
    email(to="jo@example.com", body=Has('said "yes" twice'), free="subject"))
add = partial(_add, "one call", "shop")
add("digits", "Show order 000417.", order(order_id="000417"))
add("track", "Where is the parcel with tracking code RR123456785NO?",
    track(tracking_code="RR123456785NO"))
add("nested", "Order 3 of sku P-10 and 1 of sku Q-22.",
    place(items=[{"sku": "P-10", "quantity": 3}, {"sku": "Q-22", "quantity": 1}]))
add("search", "Do you sell umbrellas?", search(query=Has("umbrella")))
add = partial(_add, "one call", "travel")
add("rain", "Is it raining in Oslo?", weather(city=Has("Oslo")))
add("no-arguments", "Which city am I in?", Call("get_location"))
add("decimal", "How much is 19.99 USD in SEK?", convert(amount=19.99, source="USD", target="SEK"))
add("reversed", "How many NOK do I get for 1,500 EUR?",
    convert(amount=1500, source="EUR", target="NOK"))
add("french", "Quel temps fait-il à Lyon ?", weather(city=Has("Lyon")))
add = partial(_add, "one call", "files")
add("read", "Show me what is in docs/setup.md.", read(path="docs/setup.md"))
add("spaces", "Open the file 'My Notes/to do.txt'.", read(path="My Notes/to do.txt"))
# fmt: on

for tools, name, prompt in [
    ("office", "thanks", "Thanks, that is all for today."),
    ("office", "cc-meaning", "In one sentence, what does cc mean in an email?"),
    ("office", "do-not-send", "Do not send anything. Just suggest one polite word to end a note."),
    ("shop", "hello", "Hello!"),
    ("shop", "sum", "What is 12 plus 30?"),
    ("shop", "name-the-tool", "Without calling it, name the tool that finds a parcel."),
    ("travel", "capital", "What is the capital of Portugal?"),
    ("travel", "translate", "Translate 'good weather' into German."),
    ("files", "extension", "Which file extension do Python scripts have?"),
    ("files", "opposite", "What is the opposite of 'old'?"),
]:
    _add("no call", tools, name, prompt)
