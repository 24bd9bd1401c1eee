import time

import pytest
from markup_oracles import assert_survives_hostile_translation, outline, shout, translate

from nmt.documents.formats.html import parse
from nmt.documents.units import ParseError

PAGE = """<!DOCTYPE html>
<HTML lang=en><head><meta charset="utf-8"><title>Tea &amp; cake</title>
<style>p > a { content: "<b>x</b>" }</style><script>if (a < b) write("</p>")</script></head>
<body><nav><a href=/>Home</a> <a href='/menu' title='Our "menu"'>Menu</a></nav>
<h1 id=top>Opening hours<a href="#top" title="Permalink">¶</a></h1>
<P CLASS=lead>We open at <B>nine <i>sharp</i></B>,
   and <a href="?a=1&amp;b=2" title=Directions>close late</a>.<!-- ask --> Press <kbd>Ctrl</kbd> or
   <img src=x.png alt="the cup"> to order&nbsp;now.
<p>A sentence that<br>
runs on, with <code>a &lt; b</code> in it.
<ul><li>One<li translate=no>Earl Grey<li>Three <span class="notranslate">Assam</span> leaves</ul>
<table><tr><td>Price<td>Two <em>pounds</em></table>
<pre>keep   <b>this</b></pre><textarea>and <this></textarea>
</body></HTML>
"""


def units(page):
    return [outline(unit) for unit in parse(page, None).units]


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("<p>One\n  sentence <b>in </b> two&#32;lines &amp; more.", ["One sentence <b>in </b>two lines & more."]),
        ("Before<div>Inside</div>After", ["Before", "Inside", "After"]),
        ("<li><a href=x> <b>All of it</b> </a>", ["All of it"]),
        ("<td>12.5<td>&mdash;<td><code>only</code>", []),
        ("Run <CODE>ls <b>-l</b></CODE> now", ["Run {<CODE>ls <b>-l</b></CODE>} now"]),
        ("See <svg><title>Dot</title><g/></svg> here", ["See {<svg><title>Dot</title><g/></svg>} here"]),
        ("A <a href=x><code>Vec</code></a> grows", ["A {<a href=x><code>Vec</code></a>} grows"]),
        ("An <a id=x></a>anchor<!-- c --> and <script>f()</script>more", ["An °anchor° and °more"]),
        ("An <a id='x'/>anchor <a href=/docs/>and link</a>", ["An °anchor <a href=/docs/>and link</a>"]),
        ("Some <b>bold <i>both</b> italic</i> words", ["Some °bold °both° italic° words"]),
        ("<p>Use <code>this<p>Next", ["Use", "Next"]),
        ("<a href=x><h3>Card</h3>Its text</a>", ["Card", "Its text"]),
        ("a < b and c<3", ["a < b and c<3"]),
        ("Ask AT&T", ["Ask AT&T"]),
        ("<script src=x /><p>Yes<![CDATA[ a > b ]]><p>Too", ["Yes", "Too"]),
        ("<img data-x='alt=\"No\"' ALT = 'Yes'/><img src=a.png alt=Too><img alt>", ["Yes", "Too"]),
        ("<title>A <b> tag</title>", ["A <b> tag"]),
        ("<h2>Usage<a href=#u>¶</a></h2><p><img src=i>Save", ["Usage", "Save"]),
        # translate
        ("Ask <i translate=no>Big Ben</i> now", ["Ask {<i translate=no>Big Ben</i>} now"]),
        ("<div translate=no title=No><p>No<p translate=yes>Yes<p>No <img alt=No></div>Yes", ["Yes", "Yes"]),
        ("<p class='a notranslate'>No<p>Yes<dl><dt translate=NO>No<dd>Yes</dl>", ["Yes", "Yes"]),
        ("<table><tr translate=no><td>No<tr><td>Yes</table>", ["Yes"]),
        ("<ul><li translate=no>No<ul><li>No</ul><li>Yes</ul>", ["Yes"]),
        ("<pre>x = 1 <i translate=yes># a comment</i> y</pre>", ["# a comment"]),
        ("<p translate=no>Use <b><i translate=yes>the house</i>, ok</b></p>Yes", ["the house", "Yes"]),
        ("Say <b translate=no>no <i translate=yes>yes</i>, no</b> now", ["Say", "yes", "now"]),
        # <br>
        (
            "Acme Ltd<br>12 High Street<br/>London<br>info@acme.test",
            ["Acme Ltd", "12 High Street", "London", "info@acme.test"],
        ),
        ("It goes <br>\n on to the<br>Old Mill.<br>then stops", ["It goes¶on to the¶Old Mill.", "then stops"]),
        ("It&nbsp;goes<br>on&nbsp;here", ["It\xa0goes¶on\xa0here"]),
        ("<a>cp</a> copies<br><a>mv</a> moves", ["<a>cp</a> copies", "<a>mv</a> moves"]),
        ("Please read the<br><a>manual</a>", ["Please read the¶<a>manual</a>"]),
        ("One line<br><br>and another", ["One line", "and another"]),
        # links
        ("<a>Home</a> | <a>About us</a>", ["Home", "About us"]),
        ("Choose: <button>Yes</button><button>No</button>", ["Choose: <button>Yes</button>", "No"]),
        ("<a>Sign in</a> or <a>register</a>", ["<a>Sign in</a> or <a>register</a>"]),
        # templates
        ("<style>a{#b{c:d}}</style><p>Yes {# no #}", ["Yes"]),
        ("<?php echo '<script>no</script>' ?><{{ tag }}>Yes</{{ tag }}>", ["Yes"]),
        ("<p title={% x %} class=no {% if a %}alt=Yes{% endif %}>", ["Yes"]),
        ("Open <code>{{</code> and end <code>}}</code> it", ["Open {<code>{{</code>} and end {<code>}}</code>} it"]),
        ("Hi {{ user.name }}, <%= n %> or ${m} new", ["Hi {{{ user.name }}}, {<%= n %>} or {${m}} new"]),
        ("{% if a > b %}More{% else %}Less<?php end(); ?>", ["More", "Less"]),
        ('<a href="{% url "x" %}" {% if a > b %}id=c{% endif %} title="To {{ x }}">Go</a>', ["Go", "To {{{ x }}}"]),
    ],
)
def test_units(page, expected):
    assert units(page) == expected


@pytest.mark.parametrize(
    "comment", ["<!-->", "<!--->", "<!-- a --!>", "<!-- a -- > b -->", "<![if x]>", "<![x]>", "</>", "</ p>", "<?x>"]
)
def test_odd_comments_end_where_a_browser_ends_them(comment):
    page = f"<p>One {comment} two<!-- c -->"
    assert units(page) == ["One °two"]
    assert_survives_hostile_translation(parse, page, 0)


@pytest.mark.parametrize("page", [PAGE, PAGE.replace("\n", "\r\n"), PAGE.rstrip(), ""])
def test_a_page_that_comes_back_unchanged_keeps_every_byte(page):
    assert translate(parse, page, list) == page


def test_line_endings_do_not_change_the_units():
    texts = [
        [[p for p in u if isinstance(p, str)] for u in parse(PAGE.replace("\n", e), None).units] for e in ("\n", "\r\n")
    ]
    assert texts[0] == texts[1]


def test_an_unchanged_unit_keeps_its_bytes_beside_changed_ones():
    page = "<p>Caf&eacute;\n <img alt=cup> here<p>Two"
    result = translate(parse, page, lambda unit: unit if len(unit) > 1 else shout(unit))
    assert result == '<p>Caf&eacute;\n <img alt="CUP"> here<p>TWO'


def test_only_alt_and_title_change_even_inside_codes():
    page = "<p>See <a href=a TITLE='it' data-title=b>this</a> <code title=\"type\">c</code> <input value=d alt=go>."
    assert translate(parse, page, shout) == (
        '<p>SEE <a href=a TITLE=\'IT\' data-title=b>THIS</a> <code title="TYPE">c</code> <input value=d alt="GO">.'
    )


def test_the_model_cannot_write_template_syntax():
    assert units(translate(parse, "<p>Hi", lambda unit: ["a {{ b }} {% c %} ${d} <?e?>"])) == [
        "a {{ b }} {% c %} ${d} <?e?>"
    ]


def test_the_model_cannot_write_control_characters():
    assert translate(parse, "<p>Hi", lambda unit: ["a\x01b\n\nc"]) == "<p>ab c"


@pytest.mark.parametrize("seed", range(10))
def test_hostile_translations_change_only_the_text(seed):
    assert_survives_hostile_translation(parse, PAGE, seed)


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("<meta charset=latin1><p>x", "<meta charset=latin1><p>&#252;"),
        ("<meta charset=UTF-8><p>x", "<meta charset=UTF-8><p>ü"),
        ("<meta charset='latin1'><script>é</script>x", "<meta charset='utf-8'><script>é</script>ü"),
        ('<meta content="text/html; charset=koi8-r">я', '<meta content="text/html; charset=utf-8">ü'),
        ('<?xml version="1.0" encoding="ISO-8859-1"?><p>é</p>', '<?xml version="1.0" encoding="utf-8"?><p>ü</p>'),
    ],
)
def test_the_declared_charset_stays_true(page, expected):
    assert translate(parse, page, lambda unit: ["ü"]) == expected


@pytest.mark.parametrize("broken", ["<!-- a > b", '<a href="x>text</a>', "<script>f()", "<p class=a"])
def test_what_would_swallow_the_rest_of_the_page_is_an_error(broken):
    with pytest.raises(ParseError, match=r"line 2: .* is never closed"):
        parse(f"<p>Fine\n{broken}", None)


@pytest.mark.slow
@pytest.mark.parametrize("piece", ["<b title=x>word ", "<div>a", "</i>{{ <% a", "<a>b</a>", "word<br>", "<!x>", "a < "])
def test_deep_nesting_and_unclosed_syntax_take_linear_time(piece):
    start = time.process_time()
    assert translate(parse, piece * 30_000 + "end" + "</b>" * 30_000, shout).count("END") == 1
    assert time.process_time() - start < 10
