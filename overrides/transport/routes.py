"""The free routes that the client calls by itself. Regeneration checks that they still exist."""

from ..runtime.call import Operation, Paging

JOBS = Operation("GET", "/v1/jobs")
JOB_PAGES = Paging(("data", "jobs"), ("data", "next_cursor"), "starting_after")
JOB = Operation("GET", "/v1/jobs/{id}")
STATUS = Operation("GET", "/v1/jobs/{id}/status")
RESULT = Operation("GET", "/v1/jobs/{id}/result")
CANCEL = Operation("POST", "/v1/jobs/{id}/cancel", resendable=True)
UPLOAD_URL = Operation("POST", "/v1/files/generate-upload-url", resendable=True)
ESTIMATE = Operation("POST", "/v1/open/estimate", resendable=True)
BALANCE = Operation("GET", "/v1/open/balance")
CATALOG = Operation("GET", "/v1/open/catalog")
#: Stands for the `status_url` of a run, whose path is not known.
RUN = Operation("GET", "status_url")
