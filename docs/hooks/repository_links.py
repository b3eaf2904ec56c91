"""A MkDocs hook that makes links to the rest of the repository work on the site.

Pages link to examples and source files by their relative paths, which is right when they are read in the repository.
For the site, each such file or folder gets a page of its own, and the link is pointed at that page.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

DOCS = Path(__file__).resolve().parents[1]
ROOT = DOCS.parent
CHANGELOG = ROOT / "CHANGELOG.md"
PAGES = {CHANGELOG: "changelog.md", ROOT / "README.md": "index.md"}
RELATIVE_LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+(?=(?:#[^)]*)?\))")
LANGUAGES = {".py": "python", ".toml": "toml", ".json": "json", ".jinja": "jinja", ".c": "c"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the changelog, and a page for each file or folder outside docs/ that a page links to."""
    files.append(File.generated(config, PAGES[CHANGELOG], abs_src_path=str(CHANGELOG)))
    for page in files.documentation_pages():
        source = Path(page.abs_src_path)
        for link in RELATIVE_LINK.findall(page.content_string):
            target = (source.parent / link).resolve()
            # A target that does not exist gets no page, so MkDocs reports the link as broken.
            if _is_outside_the_manual(target) and target.exists() and _page_of(target) not in files.src_uris:
                hidden = InclusionLevel.NOT_IN_NAV
                files.append(File.generated(config, _page_of(target), content=_listing(target), inclusion=hidden))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Point each relative link at the page that shows its target."""
    if page.file.abs_src_path is None:  # a listing
        return markdown
    folder = Path(page.file.abs_src_path).parent

    def on_the_site(link: re.Match[str]) -> str:
        return posixpath.relpath(_page_of((folder / link[0]).resolve()), posixpath.dirname(page.file.src_uri) or ".")

    return RELATIVE_LINK.sub(on_the_site, markdown)


def _is_outside_the_manual(path: Path) -> bool:
    return path not in PAGES and (not path.is_relative_to(DOCS) or path.is_relative_to(DOCS / "hooks"))


def _page_of(path: Path) -> str:
    if _is_outside_the_manual(path):
        return f"source/{path.relative_to(ROOT).as_posix()}.md"
    return PAGES.get(path) or path.relative_to(DOCS).as_posix()


def _listing(path: Path) -> str:
    """Return a page that shows a file, or the source files directly inside a folder."""
    parts = ["---\nsearch:\n  exclude: true\n---", f"# `{path.relative_to(ROOT).as_posix()}`"]
    for file in sorted(each for each in path.iterdir() if each.suffix in LANGUAGES) if path.is_dir() else [path]:
        if file != path:
            parts.append(f"## `{file.name}`")
        # The fence is longer than any that a prompt template holds.
        parts.append(f"``````{LANGUAGES.get(file.suffix, 'text')}\n{file.read_text(encoding='utf-8')}``````")
    return "\n\n".join(parts)
