import re
import unittest

import figures
import patch_table

ROOT = patch_table.PAGE.parents[1]
LINK = r"\]\((?!http)([^)#]*)#?([^)]*)\)"


class TestDocs(unittest.TestCase):
    def test_the_list_of_patches_is_current(self):
        self.assertEqual(patch_table.PAGE.read_text(), patch_table.page(), "run tools/patch_table.py")

    def test_the_table_of_models_is_current(self):
        self.assertEqual(patch_table.MODELS_PAGE.read_text(), patch_table.models_page())

    def test_the_figures_are_those_of_the_stored_results(self):
        for page in figures.PAGES:
            self.assertEqual(page.read_text(), figures.page(page), "run tools/figures.py")

    def test_links_lead_somewhere(self):
        pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
        found = [(page, *link) for page in pages for link in re.findall(LINK, page.read_text())]
        self.assertTrue(found)
        for page, name, anchor in found:
            target = page.parent / (name or page.name)
            self.assertTrue(target.exists(), (page.name, name))
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
                anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
                self.assertIn(anchor, anchors, page.name)
