from urllib.parse import urlsplit

import pytest

from tests.docs.pages import PAGES, anchors, links


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_and_anchor_resolves(page):
    def resolves(url):
        target = page.parent / url.path if url.path else page
        return target.exists() and (not url.fragment or url.fragment in anchors(target))

    relative = [url for url in map(urlsplit, links(page)) if not url.scheme]

    assert [url.geturl() for url in relative if not resolves(url)] == []
