"""Make the file share of Example Ltd., an invented firm with typical problems.

    python examples/make_share.py DIRECTORY

Finance files everything by year, Legal keeps everything, Projects saves every draft, and Marketing
has the photographs. Personal data is where you would expect it, and in one place where you would
not. Every person is invented, with domains, telephone numbers and cards reserved for examples.
"""

import io
import os
import random
import sys
import zipfile
from datetime import UTC, datetime, timedelta
from email.message import EmailMessage
from pathlib import Path
from textwrap import wrap
from xml.sax.saxutils import escape

import pikepdf
import xlsxwriter
from PIL import Image, ImageDraw, ImageFont

FIRMS = ["Alder Paper", "Birch Freight", "Cedar Print", "Elm Energy", "Larch Tools", "Oak Catering"]
ITEMS = ["paper", "freight", "printing", "power", "repairs", "catering", "training", "software"]
FORENAMES = ["Amara", "Ben", "Chloe", "Dev", "Elena", "Farid", "Grace", "Hugo", "Ines", "Jonas"]
SURNAMES = ["Ashby", "Brandt", "Castell", "Dunmore", "Eriksen", "Farrow", "Galvin", "Hartley"]
TEST_CARDS = ["4111 1111 1111 1111", "5555 5555 5555 4444", "4012 8888 8888 1881"]
PROJECTS = {"Atlas": 14.2, "Beacon": 11.5, "Cobalt": 9.4, "Delta": 8.1, "Ember": 4.3, "Fjord": 0.9}
CLAUSES = [
    ["The board", "The supplier", "Each office", "The project team", "The auditor", "The depot"],
    ["will review", "has approved", "must replace", "asked about", "has postponed", "will price"],
    ["the delivery plan", "the new racking", "the spring catalogue", "the lease", "the old vans"],
    ["before the audit", "next quarter", "once stock is counted", "as agreed", "if costs allow"],
]
OFFER = (
    "Maria Okafor (date of birth 3 July 1979) of 18 Harbour Road, Exampleton is offered a\n"
    "salary of $64,800, paid into account 40318827. Write to m.okafor@example.net.\n"
)
OOXML = "http://schemas.openxmlformats.org"


def build_zip(members: dict[str, bytes | str]) -> bytes:
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return data.getvalue()


def build_docx(paragraphs: list[str]) -> bytes:
    body = "".join(f"<w:p><w:r><w:t>{escape(text)}</w:t></w:r></w:p>" for text in paragraphs)
    office = "application/vnd.openxmlformats"
    return build_zip(
        {
            "[Content_Types].xml": f'<Types xmlns="{OOXML}/package/2006/content-types">'
            f'<Default Extension="rels" ContentType="{office}-package.relationships+xml"/>'
            '<Override PartName="/word/document.xml" '
            f'ContentType="{office}-officedocument.wordprocessingml.document.main+xml"/></Types>',
            "_rels/.rels": f'<Relationships xmlns="{OOXML}/package/2006/relationships">'
            f'<Relationship Id="rId1" Type="{OOXML}/officeDocument/2006/relationships/'
            'officeDocument" Target="word/document.xml"/></Relationships>',
            "word/document.xml": f'<w:document xmlns:w="{OOXML}/wordprocessingml/2006/main">'
            f"<w:body>{body}</w:body></w:document>",
        }
    )


def build_xlsx(rows: list[list]) -> bytes:
    with xlsxwriter.Workbook(data := io.BytesIO(), {"in_memory": True}) as book:
        # A fixed date makes the workbook's bytes reproducible.
        book.set_properties({"created": datetime(2010, 1, 1, tzinfo=UTC)})
        sheet = book.add_worksheet()
        for number, row in enumerate(rows):
            sheet.write_row(number, 0, row)
    return data.getvalue()


def build_csv(rows: list[list]) -> str:
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


def build_pdf(paragraphs: list[str]) -> bytes:
    lines = [line for text in paragraphs for line in [*wrap(text, 90), ""]]
    font = {"/Type": pikepdf.Name.Font, "/Subtype": pikepdf.Name.Type1}
    fonts = {"/Font": {"/F": {**font, "/BaseFont": pikepdf.Name.Helvetica}}}
    with pikepdf.new() as document:
        for start in range(0, len(lines), 50):
            page = document.add_blank_page(page_size=(595, 842))
            operators = (
                pikepdf.String(line).unparse() + b" '" for line in lines[start : start + 50]
            )
            page.Resources = pikepdf.Dictionary(fonts)
            page.Contents = document.make_stream(
                b"BT /F 11 Tf 14 TL 60 790 Td %s ET" % b" ".join(operators)
            )
        document.save(data := io.BytesIO(), deterministic_id=True)
    return data.getvalue()


def build_eml(
    sender: str, subject: str, sent: datetime, text: str, files: dict[str, bytes]
) -> bytes:
    message = EmailMessage()
    message["From"], message["To"] = sender, "office@example.com"
    message["Subject"], message["Date"] = subject, sent
    message.set_content(text)
    for name, content in files.items():
        message.add_attachment(content, "application", "octet-stream", filename=name)
    message.set_boundary("next-part")
    return message.as_bytes()


def build_scan(lines: list[str], image_format: str) -> bytes:
    page = Image.new("L", (1240, 1754), 250)
    font = ImageFont.load_default(36)
    ImageDraw.Draw(page).text((120, 160), "\n".join(lines), font=font, spacing=24)
    page.save(data := io.BytesIO(), image_format, resolution=150, creationDate=None, modDate=None)
    return data.getvalue()


class Share(random.Random):
    """Writes the files. Every `age` is in years before today."""

    def __init__(self, root: Path, seed: int) -> None:
        super().__init__(seed)
        self.root = root
        self.today = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)

    def get_date(self, age: float) -> datetime:
        return self.today - timedelta(days=1 + round(age * 365.25), hours=-9.5)

    def write_file(self, name: str, age: float, content: bytes | str) -> None:
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        os.utime(path, (self.get_date(age).timestamp(),) * 2)

    def copy_file(self, name: str, target_name: str, age: float) -> None:
        self.write_file(target_name, age, (self.root / name).read_bytes())

    def list_files(self, directory: str) -> list[str]:
        paths = (path for path in (self.root / directory).rglob("*") if path.is_file())
        return sorted(path.relative_to(self.root).as_posix() for path in paths)

    def generate_prose(self, title: str, paragraphs: int) -> list[str]:
        sentences = [" ".join(map(self.choice, CLAUSES)) + "." for _ in range(5 * paragraphs)]
        return [title, *(" ".join(sentences[n::paragraphs]) for n in range(paragraphs))]

    def generate_rows(self, rows: int) -> list[list]:
        lines = (
            [self.choice(FIRMS), self.choice(ITEMS), self.randrange(9000)] for _ in range(rows)
        )
        return [["Supplier", "Item", "Amount"], *lines]

    def generate_people(self, count: int) -> list[list[str]]:
        names = self.sample([f"{a} {b}" for a in FORENAMES for b in SURNAMES], count)
        return [
            [name, f"{name.lower().replace(' ', '.')}@example.org", f"020 7946 0{100 + number}"]
            for number, name in enumerate(names)
        ]

    def generate_photo(self, width: int) -> bytes:
        size = (width, width * 2 // 3)
        colours = Image.frombytes("RGB", (6, 4), self.randbytes(72)).resize(size, Image.BILINEAR)
        grain = Image.frombytes("L", size, self.randbytes(size[0] * size[1])).convert("RGB")
        Image.blend(colours, grain, 0.2).save(data := io.BytesIO(), "JPEG", quality=95)
        return data.getvalue()


def add_finance_files(share: Share) -> None:
    for age in range(15):
        year = share.today.year - age
        directory = f"Finance/{year}"
        share.write_file(
            f"{directory}/Budget {year}.xlsx", age + 0.2, build_xlsx(share.generate_rows(60))
        )
        ledger = share.generate_rows(round(9000 * 0.85**age))
        share.write_file(f"{directory}/Ledger {year}.csv", age + 0.1, build_csv(ledger))
        for number in range(1, 10 - age // 2):
            firm, item, amount = share.generate_rows(1)[1]
            invoice = build_pdf(
                [f"Invoice {number} of {year} from {firm}", f"For {item}: {amount}.00"]
            )
            share.write_file(
                f"{directory}/Invoices/{number:03} {firm}.pdf", age + number / 30, invoice
            )
    for age in range(4):
        pay = [[name, share.randrange(28, 70) * 1000] for name, *_ in share.generate_people(30)]
        payroll = build_xlsx([["Name", "Salary"], *([name, f"£{n:,}"] for name, n in pay)])
        share.write_file(
            f"Finance/Payroll/Payroll {share.today.year - age}.xlsx", age + 0.1, payroll
        )


def add_legal_files(share: Share) -> None:
    for firm in FIRMS:
        for age in share.sample(range(15), 4):
            name = f"Legal/Contracts/{firm}/Contract {share.get_date(age).year}"
            text = share.generate_prose(f"Contract with {firm}", share.randrange(20, 120))
            share.write_file(f"{name}.docx", age + 0.05, build_docx(text))
            share.write_file(f"{name}.pdf", age, build_pdf(text))
    for number in range(1, 7):
        letter = build_pdf(share.generate_prose(f"Letter {number} on the depot's lease", 4))
        share.write_file(f"Legal/Depot dispute/Letter {number}.pdf", 12 - number / 2, letter)
    for firm in FIRMS[:3]:
        page = build_scan([f"Contract with {firm}", "Signed for both parties."], "PDF")
        share.write_file(f"Legal/Signed/{firm}.pdf", share.uniform(2, 12), page)


def add_personnel_files(share: Share) -> None:
    for name, email, phone in share.generate_people(16):
        age = share.uniform(0.2, 13)
        birth_date = f"{share.randint(1, 28)} May {share.randint(1960, 1988)}"
        personal_details = [
            f"Contract of employment: {name}",
            f"Date of birth: {birth_date}. Address: {share.randint(1, 90)} Sample Street, "
            "Exampleton.",
            f"Telephone {phone}, email {email}. The salary is £{share.randint(28, 70)},000.",
        ]
        directory = f"Personnel/{'Leavers' if age > 7 else 'Staff'}/{name}"
        share.write_file(
            f"{directory}/Contract.docx",
            age,
            build_docx(personal_details + share.generate_prose("Terms", 8)),
        )
        if share.random() < 0.4:
            note = f"{name} was diagnosed with asthma, and is away for a week.\n"
            share.write_file(f"{directory}/Absence.txt", age * 0.9, note)
        elif share.random() < 0.4:
            share.write_file(
                f"{directory}/Starter form.png", age, build_scan(personal_details[:2], "PNG")
            )
    share.write_file(
        "Personnel/Handbook.pdf", 1.5, build_pdf(share.generate_prose("Staff handbook", 200))
    )
    directory = "Personnel/Recruitment/Maria Okafor"
    cv = build_docx(["Maria Okafor", "Telephone 020 7946 0018", "Ten years in charge of a depot."])
    letter = build_eml(
        "m.okafor@example.net", "Depot manager", share.get_date(0.4), "", {"CV.docx": cv}
    )
    share.write_file(f"{directory}/Application.eml", 0.4, letter)
    share.write_file(f"{directory}/CV.docx", 0.4, cv)
    share.write_file(f"{directory}/Offer to Maria Okafor.txt", 0.3, OFFER)


def add_project_files(share: Share) -> None:
    for project, age in PROJECTS.items():
        directory, plan = f"Projects/{project}", share.generate_prose(f"Plan for {project}", 40)
        for number, draft in enumerate(["draft", "draft 2", "final", "final FINAL (2)"]):
            plan[share.randrange(1, len(plan))] = share.generate_prose("", 1)[1]
            share.write_file(f"{directory}/Plan {draft}.docx", age - number / 20, build_docx(plan))
        share.write_file(f"{directory}/Costs.xlsx", age - 0.3, build_xlsx(share.generate_rows(200)))
        for number in range(share.randint(3, 8)):
            minutes_age = age - number / 12
            minutes = "\n\n".join(share.generate_prose("Minutes", share.randint(2, 9)))
            share.write_file(
                f"{directory}/Minutes/{share.get_date(minutes_age):%Y-%m-%d}.txt",
                minutes_age,
                minutes,
            )
        share.write_file(
            f"{directory}/Site.jpg", age, share.generate_photo(share.randrange(900, 1700))
        )
        share.write_file(f"{directory}/~$an final.docx", age - 0.1, share.randbytes(162))
        share.copy_file("Personnel/Handbook.pdf", f"{directory}/Handbook.pdf", min(age, 1.2))
    archive_members = {
        Path(n).name: (share.root / n).read_bytes() for n in share.list_files("Projects/Atlas")
    }
    share.write_file("Projects/Atlas handover.zip", 13.5, build_zip(archive_members))
    (share.root / "Projects/Next year").mkdir()


def add_marketing_files(share: Share) -> None:
    for age in (0.5, 2.5, 5.5, 8.5):
        directory = f"Marketing/Trade fair {share.get_date(age).year}"
        for number in range(4):
            photo = share.generate_photo(round(share.uniform(1100, 2100) - 60 * age))
            share.write_file(f"{directory}/Photos/IMG_{2040 + number}.jpg", age, photo)
        share.write_file(f"{directory}/Photos/Thumbs.db", age, share.randbytes(24_000))
        share.write_file(
            f"{directory}/Brochure.pdf", age, build_pdf(share.generate_prose("Our range", 12))
        )
        share.copy_file(
            f"{directory}/Photos/IMG_2040.jpg", f"Marketing/Website/Fair {age:.0f}.jpg", 0.4
        )
    # Personal data in an unexpected location: visitors' card numbers, stored with the photographs.
    for day in (1, 2, 3):
        rows = [[*person, share.choice(TEST_CARDS)] for person in share.generate_people(40)]
        orders = build_csv([["Name", "Email", "Phone", "Card number"], *rows])
        directory = f"Marketing/Trade fair {share.get_date(5.5).year}/Photos/misc"
        share.write_file(f"{directory}/stand day {day}.csv", 5.5, orders)


def add_sales_files(share: Share) -> None:
    for number, (name, email, phone) in enumerate(share.generate_people(14), 101):
        age, subject = share.uniform(0, 6), f"Quote {number}"
        quote = build_pdf(share.generate_prose(subject, 3))
        text = f"We accept the attached.\n\n{name}\nTelephone {phone}\n"
        mail = build_eml(
            email, f"RE: {subject}", share.get_date(age), text, {f"{subject}.pdf": quote}
        )
        share.write_file(f"Sales/Quotes/{subject}.pdf", age + 0.02, quote)
        share.write_file(f"Sales/Mail/RE {subject}.eml", age, mail)
    share.write_file("Sales/Price list.xlsx", 0.3, build_xlsx(share.generate_rows(400)))
    for name in ("Copy of Price list", "Price list (1)", "Quotes/Price list - DO NOT USE"):
        share.copy_file("Sales/Price list.xlsx", f"Sales/{name}.xlsx", 0.2)


def add_clutter_files(share: Share) -> None:
    for name in share.list_files("Projects/Cobalt") + share.list_files("Projects/Delta"):
        share.copy_file(name, name.replace("Projects", "Old server/Projects backup"), 6.2)
    for number in range(5):
        junk = share.randbytes(share.randrange(20_000, 400_000))
        share.write_file(f"Old server/Temp/~WRL{number:04}.tmp", share.uniform(6, 10), junk)
    for directory in ("Finance", "Legal", "Sales"):
        share.write_file(f"{directory}/New Text Document.txt", share.uniform(1, 9), "")
    deep = "/".join(["Documents from the old laptop that are still to be sorted"] * 5)
    names = ["plan.v2", ".profile", "Résumé des coûts.txt", "見積書.txt", " R&D #1 (50%).txt"]
    if os.name != "nt":
        names += ["Q3: what next?.txt", "Misc./notes.txt", "aux.txt", f"{deep}/notes.txt"]
    for name in names:
        share.write_file(
            f"Projects/Shared/{name}", share.uniform(0, 6), share.generate_prose("", 1)[1]
        )


def make_share(root: Path, seed: int = 1) -> None:
    """The same seed gives the same share all day."""
    share = Share(root, seed)
    for add_files in (
        add_finance_files,
        add_legal_files,
        add_personnel_files,
        add_project_files,
        add_marketing_files,
        add_sales_files,
        add_clutter_files,
    ):
        add_files(share)


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    directory = Path(sys.argv[1])
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        sys.exit(f"{directory} is not an empty directory; choose a new one")
    make_share(directory)
