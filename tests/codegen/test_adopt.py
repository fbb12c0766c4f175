"""`adopt` works on a generated method whose arguments have the names of its own."""

import pytest

from tests.codegen.documents import STRING, document, merge, obj, operation
from tests.codegen.projects import Project


def test_a_method_with_its_own_id_can_be_adopted(tmp_path):
    route = operation(obj(url=STRING), body=obj({"status_url": STRING}))
    project = Project(tmp_path)
    project.regenerate(merge(document({"POST /v1/clips/{id}/extend": route})))
    options = {"generation_spend_cap_usd": 1, "allow_unpriced": True}
    order = {"id": "clip_7", "status_url": "https://shop.test/7", **options}
    with project.imported() as package:
        from sume_client.testing import FakeSume

        fake = FakeSume()
        fake.add_route("/v1/clips/clip_7/extend")
        with fake.client() as old, fake.client() as sume:
            job_id = old.clips.extend(idempotency_key="old-key", **order).id
            with pytest.raises(package.InputError, match=r"adopt\(sume.clips.extend, job_id"):
                sume.adopt(sume.clips.extend, id=job_id, **options)
            sume.adopt(sume.clips.extend, job_id, **order)
            assert (sume.clips.extend(**order).id, len(fake.charges)) == (job_id, 1)
