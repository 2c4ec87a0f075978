"""A model's Markdown is shown as such, and stays text."""

from playwright.sync_api import expect

from support.browser import MARKUP, ask, reach
from support.servers import FileServer

CODE = 'def f(x):  # *one*\n    return "<b>" * 2'
ANSWER = f"""# Title

1. 1 **bold** `a|b`
2. [two](https://example.invalid/two) two

| a | b |
|--:|---|
| 🎉 | &lt; |

```python
{CODE}
```

End."""
COPYING = "navigator.clipboard.writeText = async (text) => { window.copied = text; }; 0"


def test_tables_lists_and_code_keep_their_tokens(visit, server, puppet):
    puppet.says(ANSWER)
    page = visit(server)
    ask(page, "Hi")
    answer = reach(page, "done").locator(".answer")
    expect(answer.locator("h1")).to_have_text("Title")
    expect(answer.locator("ol li")).to_have_text(["1 bold a|b", "two two"])
    expect(answer.locator("td")).to_have_text(["🎉", "<"])
    expect(answer.locator(".keyword")).to_have_text(["def", "return"])
    expect(answer.locator("a")).to_have_attribute("href", "https://example.invalid/two")
    answer.locator("strong .token").first.hover()
    expect(page.locator("#tip .chosen td").first).to_have_text("b")

    page.evaluate(COPYING)
    for button, expected in (("Copy code", CODE), ("Copy", ANSWER)):
        page.get_by_role("button", name=button, exact=True).click()
        assert page.evaluate("window.copied") == expected


def test_hostile_markdown_runs_nothing_and_fetches_nothing(visit, server, puppet):
    with FileServer() as site:
        lines = [
            f"![secret]({site.url}/a.png) <script>alert(1)</script> {MARKUP}",
            "[a](javascript:alert(1)) [b](JaVaScRiPt&#58;alert(1)) [c](data:text/html,x)",
            f"[d](../api/tags) [e](//{site.url[7:]}) <iframe src={site.url}>",
            '```"><img src=x>\n</code></pre><img src=x>\n```',
        ]
        puppet.says("\n\n".join(lines))
        page = visit(server)
        ask(page, "Hi")
        answer = reach(page, "done").locator(".answer")
        expect(answer.locator("pre")).to_have_text("</code></pre><img src=x>")
        expect(answer).to_contain_text("<script>alert(1)</script>")
        assert answer.locator("img, script, iframe, b").count() == 0
        assert answer.locator("a").all_text_contents() == ["secret"]
        assert site.requests == []
