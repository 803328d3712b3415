from contextlib import ExitStack

import pytest

from skillcell import Profile, SandboxCodeExecutor


@pytest.fixture(scope="module")
def executor():
    with SandboxCodeExecutor(profile=Profile(pool_size=1)) as shared:
        yield shared


@pytest.fixture
def make_executor():
    with ExitStack() as stack:

        def make(**options):
            options.setdefault("profile", Profile(pool_size=0))
            return stack.enter_context(SandboxCodeExecutor(**options))

        yield make
