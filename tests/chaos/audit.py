"""The checks. Each compares what the fake charged with what the ledger and the callers hold."""

from collections import Counter, defaultdict
from decimal import Decimal

from tests.chaos.plan import BUDGET_PERIODS, KILLS, RESEND_FAULTS, number_of
from tests.chaos.worker import OVER_BUDGET

ONCE = "no intent charged twice"
RECORDED = "no charge without a record"
WITHIN_BUDGET = "no budget passed"
RIGHT_RECEIPT = "every receipt belongs to its intent"
BALANCED = "the ledger's totals equal the fake's"
PROGRESS = "everything that fits its budgets is bought"
RECOVERED = "no listed job is left to an operator"
SEVERE = "every kind of fault happened"

BOUGHT_DURING_FAULTS = "charges before the faults stopped"
DROPS = "submits with no reply"
SERVER_ERRORS = "submits answered 5xx"
REPLAYS = "submits answered as repeats"
LATE_REPLIES = "replies delayed past the retention"
CONFLICTS = "submits answered 409"
OTHER_API_KEY = "receipts for an intent that was first asked for with another API key"
OTHER_DELIVERY = "receipts for an intent that was first asked for with another delivery"
CRASHES = "store crashes"
FREEZES = "store freezes"
REFUSED_BY = {kind: f"calls refused by a budget for {kind}" for kind in ("order", *BUDGET_PERIODS)}

# Why a claim can still be open after the workers' retries and `reconcile`.
LEFT_RUN = "left to an operator: a run was bought, and runs are not in the job list"
LEFT_UNBOUGHT = "left to an operator: nothing was bought, and the job list cannot prove that"
LEFT_JOB = "left to an operator: a job was bought, and reconcile missed it"


def promises(plan, charges, claims):
    """What must be true whenever no worker is running, even before any recovery."""
    times = Counter(map(number_of, charges))
    by_key = {claim.sent_key: claim for claim in claims}
    return {
        ONCE: [plan.intents[number].text for number, count in times.items() if count > 1],
        RECORDED: [c.id for c in charges if not _is_record(by_key.get(c.idempotency_key), c)],
        WITHIN_BUDGET: [n for n, usd in _spent(plan, charges).items() if usd > plan.limits[n]],
    }


def final_state(plan, fake, answers, receipts, ledger_totals):
    """What must be true once every claim is resolved and every intent has been asked for again."""
    spent = _spent(plan, fake.charges)
    paid_for = {number_of(charge): charge.id for charge in fake.charges if not charge.refunded}

    def belongs_to(intent, job_id):
        if intent.number in paid_for:
            return job_id == paid_for[intent.number]
        return fake.status(job_id) == "failed"

    def is_done(intent, outcome):
        fits = all(spent[name] + intent.hold <= plan.limits[name] for name in intent.budget_names)
        return outcome.job_id or (outcome.what == OVER_BUDGET and not fits)

    return {
        RIGHT_RECEIPT: [
            f"{intent.text}: {job_id}"
            for intent, job_ids in receipts.items()
            for job_id in job_ids
            if not belongs_to(intent, job_id)
        ],
        BALANCED: [
            f"{name}: ${ledger_totals.get(name, 0)} in the ledger, ${spent[name]} charged"
            for name in {*spent, *ledger_totals}
            if ledger_totals.get(name, 0) != spent[name]
        ],
        PROGRESS: [
            f"{intent.text}: {outcome.what}"
            for intent, outcome in answers.items()
            if not is_done(intent, outcome)
        ],
    }


def severity(intents, counts):
    """A run in which nothing went wrong, or little was bought, would prove nothing."""
    wanted = [*KILLS, *RESEND_FAULTS, *REFUSED_BY.values()]
    wanted += [DROPS, SERVER_ERRORS, REPLAYS, LATE_REPLIES, CRASHES, FREEZES]
    wanted += [CONFLICTS, OTHER_API_KEY, OTHER_DELIVERY]
    bought = counts[BOUGHT_DURING_FAULTS]
    return {
        SEVERE: [f"never: {name}" for name in wanted if not counts[name]],
        PROGRESS: [f"only {bought} {BOUGHT_DURING_FAULTS}"] if bought < intents / 2 else [],
    }


def _is_record(claim, charge):
    if claim is None or claim.state == "refused":
        return False
    # Two failed jobs can share a key. Neither cost anything, and the ledger may name either.
    return claim.state == "open" or claim.job_id == charge.id or charge.refunded


def _spent(plan, charges):
    spent = defaultdict(Decimal)
    for charge in charges:
        for name in plan.intents[number_of(charge)].budget_names:
            spent[name] += 0 if charge.refunded else charge.usd
    return spent
