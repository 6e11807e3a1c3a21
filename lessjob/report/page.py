"""Put the page together.

Users' text reaches it in two ways only: escaped by the template, or as JSON that the script sets as text.
Should either ever fail, the page's policy lets no other script run, and nothing be fetched.
"""

import base64
import functools
import hashlib

import jinja2

from lessjob import __version__
from lessjob.report import advice, evaluation, explanation, figures, plot, table, verdict, wording
from lessjob.report.facts import Facts

_ASSETS = jinja2.PackageLoader("lessjob.report", "assets")


@functools.cache
def templates() -> jinja2.Environment:
    made = jinja2.Environment(
        loader=_ASSETS,
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    made.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    made.filters |= {"signed": wording.signed, "counted": wording.counted, "format": format}
    made.globals |= {
        "advice": advice,
        "evaluation": evaluation,
        "explanation_of": explanation,
        "figures": figures,
        "frame": plot,
        "verdict": verdict,
    }
    return made


def render(facts: Facts) -> bytes:
    environment = templates()
    script, style = (_ASSETS.get_source(environment, name)[0] for name in ("report.js", "report.css"))
    page = environment.get_template("report.html").render(
        facts=facts,
        verdicts={
            r.method: verdict.build_verdict(r.diagnostics, r.method, facts.comparisons)
            for r in facts.rankings
        },
        table=table.data(facts),
        version=__version__,
        style=style,
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return page.encode(errors="replace")
