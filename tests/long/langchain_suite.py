"""LangChain's standard suite, with no expected failure, on a model that calls tools."""

import pytest
from langchain_tests.integration_tests import ChatModelIntegrationTests

from tests.langchain.test_standard import Integration


class TestGranite(Integration, ChatModelIntegrationTests):
    @pytest.fixture
    def folder(self, granite):
        return granite
