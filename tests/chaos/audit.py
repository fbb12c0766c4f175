"""The checks. Each compares what the fake charged with what the ledger and the callers hold."""

from collections import Counter, defaultdict
from decimal import Decimal

from tests.chaos.plan import ANYWHERE, STEPS, number_of

ONCE = "no intent charged twice"
RECORDED = "no charge without a record"
WITHIN_BUDGET = "no budget passed"
RIGHT_RECEIPT = "every receipt is its intent's own"
BALANCED = "the ledger's totals are the fake's"
PROGRESS = "all that fits its budget is bought"
SEVERE = "every kind of trouble happened"

BOUGHT_IN_STORM = "charges before the faults stopped"
DROPS = "submits dropped"
SERVER_ERRORS = "submits answered 5xx"
REPLAYS = "submits answered as repeats"
FORGETTINGS = "times every key was forgotten"
RESTARTS = "store restarts"


def promises(intents, charges, claims):
    """What must be true whenever no worker is running, before any recovery too."""
    times = Counter(map(number_of, charges))
    by_key = {claim.sent_key: claim for claim in claims}
    budgets = {intent.order: intent.budget for intent in intents}
    return {
        ONCE: [intents[number].text for number, count in times.items() if count > 1],
        RECORDED: [c.id for c in charges if not _is_record(by_key.get(c.idempotency_key), c)],
        WITHIN_BUDGET: [
            order for order, usd in _spent(intents, charges).items() if usd > budgets[order]
        ],
    }


def ending(fake, answers, receipts, spends):
    """What must be true once every claim is resolved and every intent has been asked for again."""
    intents = list(answers)
    spent = _spent(intents, fake.charges)
    paid_for = {number_of(charge): charge.id for charge in fake.charges if not charge.refunded}
    in_ledger = {spend.business_id: spend.total_usd for spend in spends}

    def is_own(intent, job_id):
        if intent.number in paid_for:
            return job_id == paid_for[intent.number]
        return fake.status(job_id) == "failed"

    def is_done(intent, outcome):
        fits = spent[intent.order] + intent.hold <= intent.budget
        return outcome.job_id or (outcome.what == "BudgetExceededError" and not fits)

    return {
        RIGHT_RECEIPT: [
            f"{intent.text}: {job_id}"
            for intent, job_ids in receipts.items()
            for job_id in job_ids
            if not is_own(intent, job_id)
        ],
        BALANCED: [
            f"{order}: ${in_ledger.get(order, 0)} for ${spent[order]}"
            for order in {*spent, *in_ledger}
            if in_ledger.get(order, 0) != spent[order]
        ],
        PROGRESS: [
            f"{intent.text}: {outcome.what}"
            for intent, outcome in answers.items()
            if not is_done(intent, outcome)
        ],
    }


def severity(intents, counts):
    """A run in which nothing went wrong, or nothing was bought, would show nothing."""
    wanted = [*STEPS, ANYWHERE, "BudgetExceededError"]
    wanted += [DROPS, SERVER_ERRORS, REPLAYS, FORGETTINGS, RESTARTS]
    bought = counts[BOUGHT_IN_STORM]
    return {
        SEVERE: [f"never: {name}" for name in wanted if not counts[name]],
        PROGRESS: [f"only {bought} {BOUGHT_IN_STORM}"] if bought < intents / 2 else [],
    }


def _is_record(claim, charge):
    if claim is None or claim.state == "refused":
        return False
    # Of two failed jobs under one key, neither of which cost anything, the ledger may name either.
    return claim.state == "open" or claim.job_id == charge.id or charge.refunded


def _spent(intents, charges):
    spent = defaultdict(Decimal)
    for charge in charges:
        spent[intents[number_of(charge)].order] += 0 if charge.refunded else charge.usd
    return spent
