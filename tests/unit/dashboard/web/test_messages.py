"""Checks of the dashboard's address."""

import pytest

from volery import VoleryError
from volery_services.dashboard.web.messages import check_url


@pytest.mark.parametrize("url", ["volery.example.org", "http://", "http://[", "http://a/#/jobs"])
def test_an_address_that_no_link_can_be_made_of_is_refused(url):
    with pytest.raises(VoleryError, match="--url: expected"):
        check_url(url, "--url")
