import re

import polars as pl
import pytest

from reshelve.pii.detectors import addresses
from reshelve.pii.scanner import Scanner
from reshelve.pii.text_buffer import TextBuffer

pytestmark = pytest.mark.quick

#: Each address is in brackets.
EXAMPLES = [
    "She lives at [45 Queen Street, Melbourne, VIC 3000], and was born there.",
    "SHE LIVES AT [45 QUEEN STREET, MELBOURNE VIC 3000] AND WAS BORN THERE.",
    "Write to [1200 N. Harbor Blvd., Suite 210, St. Louis, MO 63101-2204, USA]. We reply soon.",
    "[350 W 42nd St #12B, New York, NY 10036]",
    "[88 Elm St NE, Denver, CO 80202] 303 555 0142",
    "[9 Birch Ct, Hartford, CT 06103]",
    "[One Harbor Plaza, Portland, OR 97201]",
    "It is at [12 Mill St]. Peter Brown 2019 says so.",
    "It is at [12 Mill Road]. Canada is far away.",
    "Between [12 Mill Road] and [7 May Street] there is a shop.",
    "Ann Lee\r\n[Flat 4, Rowan House\r\n18 Station Road\r\nYork\r\nYO1 6HT]\r\nTel: 01904 496000",
    "[18 Station Road, Leeds]\n07700 900123",
    "[18 Station Road]\nAnn.Lee@example.org",
    "[18 Station Road]\nDear Ann,",
    "> [221B Baker Street\n> London NW1 6XE\n> United Kingdom]\n> Phone: 1",
    "[3 The Green, Little Snoring, Norfolk NR21 0AA]",
    "[6 St John's Close, Newcastle upon Tyne NE1 4LP]",
    "We met at [4 Orchard Way] last week.",
    "[Unit 5/14 Beach Parade, Manly NSW 2095]",
    "[200 King Street West, Toronto, ON M5H 3T4, Canada]",
    "[31 Oak Park, Tralee, Co. Kerry, V92 C8P1]",
    "[14 Pearse Street, Dublin 2]",
    "[Flat 12, Lotus Towers, 5th Main Road, Indiranagar, Bengaluru - 560038]",
    "[C-18, Sector 62, Noida, Uttar Pradesh 201309]",
    "[22, Nehru Marg, Jaipur-302001]",
    "[Goethestraße 7a, 80336 München, Germany]",
    "[Am Hang 5, 53113 Bonn]",
    "[Berliner Str. 12\n10715 Berlin]",
    "[Keizersgracht 62, 1015 CS Amsterdam]",
    "[Storgatan 3, 114 55 Stockholm]",
    "[Nørrevej 18, 8000 Aarhus]",
    "[12, rue de la République, 69002 Lyon]",
    "[8 avenue Foch, 75016 Paris]",
    "[Via dei Mille, 14 - 20129 Milano]",
    "[Rua das Flores 28, 1200-195 Lisboa]",
    "[ul. Długa 15/3, 00-238 Warszawa]",
    "[P.O. Box 77, Boise, ID 83701]",
    "[Postfach 1140, 53001 Bonn]",
    "[PSC 802, Box 14, APO AE 09499]",
    "Address: [17 Kestrel Heights]\nPhone: 555 0142",
    "Address line 1: [17 Kestrel Heights]",
    "His address is [Vinohradská 12, Praha].",
    "i live at [12 high street, leeds ls6 1qf] with my mum",
    'Ann,"[12 Mill Road, Derby]",Bob Ray,45000',
    "7,[12 Mill Road],Bob Ray,45000",
    "7,[12 Mill Road,Salem,MA,01970],555-0142",
    "Ann\t[12 Mill Road]\tSales Manager",
    "[12 Mill Road]    Pay Period 2026",
    "Cy,[4 Oak Close],York",
    "Cy,[4 Oak Park,York,YO1 6HT],Sales",
    "Visit [10 Mill Road, London, SW1A 2AB, UK] today",
    "Ann Lee [12 Mill Road, Apt 4]",
    "Visit [Lindenstrasse 4]",
    "[1234 County Road 12, Ames, IA 50010]",
    "[Mill Lane, Oxford OX1 2AB]",
    "[2 Martin Luther King Jr. Drive SE, Atlanta, GA 30334]",
    "[12 Avenue of the Americas, New York, NY 10013]",
    "[No. 12, 3rd Cross, Gandhi Nagar, Chennai 600020]",
    "[12 Mill Road, Boston] 617 555 0142",
    "[12 Mill Road], Tuesday at ten",
    "See 347 U.S. 483, 74 S. Ct. 686 (1954), and 12 St. Louis L.J. 55.",
    "Please send it to [17 Kestrel Heights] by noon.",
    "[Avenue Louise 54, 1050 Bruxelles]",
    "[9 elm drive, apt 4, salem, ma 01970]",
    "Resides at [Flat 3, Lotus Towers, 14th Cross Road, Bengaluru 560003].",
    "We sent it to 15 Members and 1 University Hospital, Oslo, Norway.",
    "[2100 West El Camino Real, Suite 5, Palo Alto, CA 94306]",
    "Fit a 3 Way Switch and 2 Hard Drive bays.",
    "Section 5 Close, Unit 3, Room 101, Chapter 12 Wall Street",
    "The 2019 Supreme Court ruling widened a 4 lane road.",
    "He lives in London 2019 to 2021.",
    "The IP address is 10.0.0.1 and the address space is 64 KB.",
    "We address 3 Key Issues.",
    "Tick box 4 on the form. Sent via Email 3 times.",
    "It rose to 25 Basis Points at 10 Eastern Time.",
    "The 1st Place Award went to 2 Main Characters at 3 PM.",
    "",
]


def bracket_addresses(text: str) -> str:
    for start, end in reversed(addresses.find_addresses(TextBuffer.from_text(text)).rows()):
        text = f"{text[:start]}[{text[start:end]}]{text[end:]}"
    return text


def strip_brackets(text: str) -> str:
    return re.sub(r"[][]", "", text)


@pytest.mark.parametrize("example", EXAMPLES)
def test_address_spans_are_exact(example):
    assert bracket_addresses(strip_brackets(example)) == example


def test_texts_in_one_buffer_are_independent():
    fragments = ["He lives at", "17 Kestrel Heights", "12 Mill", "Road", "[9 Elm Road]", ", Derby"]
    joined_text = "\0".join([*EXAMPLES, *fragments])
    assert bracket_addresses(strip_brackets(joined_text)) == joined_text


@pytest.mark.parametrize("text", ["", "1" * 100_000, "A" * 100_000, "1 St " + "AB " * 30_000])
def test_degenerate_input_returns_an_empty_frame(text):
    spans = addresses.find_addresses(TextBuffer.from_text(text))
    assert spans.is_empty()
    assert spans.schema == {"start": pl.Int64, "end": pl.Int64}


def test_postcode_can_span_a_line_break():
    text = "She lives at 12 Mill Road, Leeds LS1\n4AB and walks to work."
    spans = Scanner(["StreetAddress"]).find_spans([text], include_values=True)
    assert spans["value"].to_list() == ["12 Mill Road, Leeds LS1\n4AB"]
