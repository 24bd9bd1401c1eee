"""What writers of English put in place of the right word, ending or letters."""

import re

from nmt.data.noise.lexicon import WeightedChoices


def _table(text: str) -> dict[str, WeightedChoices]:
    """Parse entries such as "on: in at; to: for". Errors are listed by frequency, and _ stands for a space."""
    entries = (entry.replace(":", " ").split() for entry in text.split(";"))
    return {
        right: WeightedChoices({wrong.replace("_", " "): 1 / rank for rank, wrong in enumerate(errors, 1)})
        for right, *errors in entries
    }


ARTICLES = _table("a: the an; an: a the; the: a")
PREPOSITIONS = _table(
    "on: in at to of for about with; in: on at to of for into with; at: in on to for; to: for with in at on of;"
    "for: to of in on with about; of: for in about on from to with; with: to by of in for on; from: of by in to for;"
    "by: with from for in of; about: of on for to with; into: in to; during: in for while; since: from for;"
    "as: like for; than: then that as from; among: between in; between: among; through: by with; until: to by;"
    "over: on in; within: in; towards: to; toward: to"
)
AGREEMENT = _table(
    "is: are; are: is; am: is are; was: were; were: was; has: have; have: has; does: do; do: does; isn't: aren't;"
    "aren't: isn't; wasn't: weren't; weren't: wasn't; doesn't: don't; don't: doesn't; hasn't: haven't; haven't: hasn't"
)
TENSES = _table(
    "was: is; were: are; is: was; are: were; had: have has; has: had; have: had; would: will; will: would; could: can;"
    "can: could; did: do does; didn't: don't doesn't; wasn't: isn't; couldn't: can't; wouldn't: won't"
)
PRONOUNS = _table(
    "these: this; those: that; this: these that; they: it them; them: it they; it: they this; their: his its they;"
    "its: their; who: which that whom; which: who what; that: what who; whose: who which; me: I my; my: me; him: he;"
    "our: us; us: we; your: you; themselves: themself theirselves them; ourselves: ourself; there: it"
)
WORDS = _table(
    "their: there they're; there: their; they're: their there; its: it's; it's: its; your: you're; you're: your;"
    "too: to; to: too; than: then that; then: than; whose: who's; were: where; where: were; whether: weather if;"
    "affect: effect; affects: effects; affected: effected; effect: affect; effects: affects; lose: loose; live: life;"
    "lives: lifes live; life: live; accept: except; except: expect; advice: advise advices; choose: chose;"
    "know: now no; now: know; quite: quiet; quiet: quite; through: trough though threw; though: thought;"
    "thought: though; think: thing; thing: think; things: thinks; from: form; of: off; off: of; and: an; our: are;"
    "here: hear; hear: here; write: right; buy: by; break: brake; piece: peace; passed: past; principal: principle;"
    "principle: principal; believe: belief; belief: believe; prove: proof; succeed: success; safe: save; save: safe;"
    "feel: fill; leave: live; he: she; many: much a_lot; much: many; few: little; fewer: less; number: amount;"
    "other: another others; another: other an_other; others: other; most: most_of almost; every: all; all: every;"
    "people: peoples persons person; children: childrens childs; men: mans; women: womans;"
    "well: good; better: more_better;"
    "make: do; makes: does; made: did; do: make; doing: making; tell: say; told: said; say: tell; said: told;"
    "teach: learn; learn: study; raise: rise; because: cause because_of; although: despite; despite: despite_of;"
    "cannot: can_not; nowadays: now_a_days nowdays nowaday; everyone: every_one; everything: every_thing;"
    "something: some_thing; someone: some_one; anything: any_thing nothing; everybody: every_body; without: with_out;"
    "sometimes: some_times sometime; themselves: them_selves; myself: my_self; itself: it_self; maybe: may_be;"
    "however: how_ever; therefore: there_fore therefor; moreover: more_over; furthermore: further_more; into: in_to;"
    "whereas: where_as; already: all_ready; throughout: through_out; instead: in_stead; always: all_ways alway;"
    "you: u; information: informations; knowledge: knowledges; research: researches; equipment: equipments;"
    "homework: homeworks; evidence: evidences; pollution: pollutions; money: moneys; fish: fishes; stuff: stuffs"
)
_PHRASES = (
    "a lot, in fact, in order, as well, at least, each other, even though, of course, in spite, in front, every day, "
    "every time, no one, high school, may be, a few, a little, thank you, at all, such as, up to"
)
JOINED_WORDS = frozenset(tuple(phrase.split()) for phrase in _PHRASES.split(","))

_ENDINGS = (
    "ly/ ly/le ily/y ally/ ence/ent ance/ant ency/ent ity/ ity/e ility/le ion/ ion/e ation/e ation/ ment/ ness/ "
    "iness/y ful/ al/ al/e y/ ty/ ic/y ical/y ic/ical ous/ ive/ion ive/ ed/ing th/ ce/t ist/ism"
)
DERIVATIONS = [tuple(pair.split("/")) for pair in _ENDINGS.split()]  # either ending may be put for the other

# Spellings by ear: a pattern, and what may replace it.
SOUNDS = [
    (re.compile(pattern), replacements.split("/"))
    for pattern, replacements in {
        r"(?<=\w\w)[aeiou](?=[^aeiouy])": "a/e/e/i/o/u/",  # unstressed vowels
        r"(?<=[^aeiou])[ei](?=[^aeiouy]\w)": "e/i/a",
        r"(?<=\w)([b-df-hj-np-tv-z])\1": r"\1",
        r"(?<=[aeiou])([cdflmnprst])(?=[aeiouy]|$)": r"\1\1",
        r"(?<=\w)([aeiou])([aeiou])": r"\2\1/\1/\2",
        r"ie|ee|ea": "ei/ee/ea/e/ie/i",
        r"(?<=\w{3})e(?=$|ly|ment|ful|s$)": "",
        r"(?<=\w\w[^aeiouy])(?=$|ing$|ment|ly$)": "e",
        r"(?<=\w\w)[ae](?=n(?:t|ce|cy))": "a/e",
        r"(?<=\w)(?:c|sc|ss)(?=[eiy])": "s/ss/c",
        r"(?<=\w)s(?=[ei])": "c/z/ss",
        r"(?<=\w)(?:ti|ssi|si|ci)(?=on|al|ous|ent)": "si/ti/ci/sh",
        r"ck|ch|(?<=\w)c(?=[aou])|q": "k/c",
        r"ph": "f",
        r"(?<=[wgcrt])h": "",
        r"ght": "gth/t/ht",
        r"ful$": "full",
        r"ally$": "ly/aly",
        r"(?<=\w\w)(?:i(?=es$|ed$|ly$|er$)|y(?=ing$))": "y/",
        r"(?<=\w)y": "i/ie/ey",
        r"(?<=\w\w)[eoa]r(?=s?$)": "er/or/ar/ur",
        r"(?<=\w\w)(?:le|al|el)$": "le/al/el",
        r"ou|au|ow": "o/u/ou/au",
        r"(?<=[aeiou])[nr](?=[^aeiouy])": "",
        r"(?<=\w)[mn](?=[bpfm])": "n/m",
        r"(?<=\w)(?:r(?=[aeiou])|l(?=[aeiou]))": "l/r",
        r"(?<=\w)([rl])([aeiou])": r"\2\1",
        r"x(?:c(?=[ei]))?": "x/xs/s/xc",
    }.items()
]
