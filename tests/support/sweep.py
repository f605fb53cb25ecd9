"""Holds pagefill against eager attention in transformers' model types: `sweep.py RESULTS [TYPE...]`.

Each type's outcome is added to RESULTS, as a line of JSON, as soon as it is known. Without types, all that
RESULTS lacks are run.
"""

import collections
import contextlib
import json
import logging
import resource
import signal
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

import torch
import transformers

import pagefill
from pagefill.engines.transformers import register
from sweep_cases import BATCHING, can_batch, cases_for, inputs_for
from tiny_models import MODEL_TYPES, build

TOLERANCE = 1e-3  # of an output's largest value
SECONDS = 40
RECIPES = [
    *("window derive", "window", "window fill", "derive multihead", "sections", "sections multihead fill"),
    *("deep window derive", "deep fill", "deep sections multihead", "wide"),
]
# In these, padding that sees no key reaches real tokens. There eager gives V's mean, and sdpa and pagefill 0.
JUDGES = {"blt": "sdpa", "diffusion_gemma": "sdpa"}
# Alone, this causal part of BLT is given no mask, without which eager attention is not causal.
JUDGES["blt_global_transformer"] = "sdpa"
FINE = ("matches", "own attention", "no attention", "refused", "not built")


def result_of(case, model):
    torch.manual_seed(0)
    return [x for x in case(model) if x.is_floating_point() and x.numel()]


def eager_results(model_type):
    """The first recipe and inputs that eager attention runs, the cases that it runs, and their results."""
    problems = []
    for recipe in RECIPES:
        try:
            model = build(model_type, recipe, JUDGES.get(model_type, "eager"))
            candidates = inputs_for(model)
        except Exception as error:
            problems.append(error)
            continue
        if not candidates:
            raise LookupError(f"no inputs are known for {type(model).__name__}")
        for inputs in candidates:
            cases, results = cases_for(model, inputs), {}
            for name, case in cases.items():
                try:
                    found = result_of(case, model)
                    if not found or any(x.isnan().any() for x in found):
                        raise ArithmeticError("eager attention gives NaN, or nothing")
                    results[name] = found
                except Exception as error:
                    problems.append(error)
                    if name == "even":
                        break
            if results:
                return recipe, cases, results
    raise problems[0]


def error_between(found, expected):
    errors = [0.0]
    for ours, theirs in zip(found, expected, strict=True):
        usable = theirs.abs() < 1e8  # some logits are masked
        gaps = torch.where(ours == theirs, 0, ours - theirs).abs().nan_to_num(torch.inf)
        errors.append(float(gaps.max() / (theirs.where(usable, 0).abs().max() + 1e-30)))
    return max(errors)


@torch.no_grad()
def outcome_of(model_type):
    """Its "status" is one of FINE, "differs" or "fails"."""
    register()
    try:
        recipe, cases, expected = eager_results(model_type)
    except Exception as error:
        return {"status": "not built", "why": described(error)}
    errors, problems = {}, {}
    with mock.patch.object(pagefill, "attention", wraps=pagefill.attention) as attention:
        try:
            model = build(model_type, recipe, "pagefill")
        except Exception as error:
            return {"status": "fails", "why": described(error)}
        for name, result in expected.items():
            try:
                errors[name] = error_between(result_of(cases[name], model), result)
            except Exception as error:
                problems[name] = error
    if BATCHING in problems and not can_batch(build(model_type, recipe, "eager")):
        del problems[BATCHING]
    others = [error for error in problems.values() if not isinstance(error, pagefill.PagefillError)]
    if max(errors.values(), default=0) > TOLERANCE:
        status = "differs"
    elif problems:
        status = "fails" if others else "refused"
    elif attention.called:
        status = "matches"
    else:
        attends = any("Attention" in type(module).__name__ for module in model.modules())
        status = "own attention" if attends else "no attention"
    why = {"why": described((others or list(problems.values()))[0]), "in": list(problems)} if problems else {}
    return {"status": status, "recipe": recipe, "errors": errors} | why


def described(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


class OutOfTime(BaseException):
    """Not an Exception, so that nothing on the way takes it for a model's own failure."""


@contextlib.contextmanager
def time_limit():
    def stop(*_):
        raise OutOfTime

    signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def main(results, *model_types):
    resource.setrlimit(resource.RLIMIT_DATA, (6 << 30, 6 << 30))
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    path = Path(results)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    outcomes = {each["type"]: each for each in map(json.loads, path.read_text().splitlines())}
    for model_type in model_types or [each for each in MODEL_TYPES if each not in outcomes]:
        started = time.process_time()
        try:
            with time_limit():
                outcome = outcome_of(model_type)
        except OutOfTime:
            outcome = {"status": "out of time"}
        outcomes[model_type] = {
            "type": model_type,
            "seconds": round(time.process_time() - started, 1),
        } | outcome
        with path.open("a") as file:
            print(json.dumps(outcomes[model_type]), file=file)
        print(model_type, outcome["status"], outcome.get("why", ""), flush=True)
    counts = collections.Counter(each["status"] for each in outcomes.values())
    print(f"transformers {transformers.__version__}: {dict(counts.most_common())}")
    return any(status not in FINE for status in counts)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
