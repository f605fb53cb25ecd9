"""Plans of sound batches cover what is seen, once, and little else."""

import random

import pytest
from plan_cases import FORMS, RULES, draw_case
from plans import check_plan, make_plan


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("form", FORMS)
def test_random_batches(form, rule):
    for seed in range(6 if rule == "none" else 3):
        case = draw_case(random.Random(f"{form} {rule} {seed}"), form, rule)
        plan = make_plan(case.scheduler, case.table, case.tokens, case.packing)
        check_plan(case.scheduler, plan, rule, case.tokens, case.requests)
