import re
import unittest

import patch_table

ROOT = patch_table.PAGE.parents[1]


class TestDocs(unittest.TestCase):
    def test_the_list_of_patches_is_current(self):
        self.assertEqual(patch_table.PAGE.read_text(), patch_table.page(), "run tools/patch_table.py")

    def test_the_table_of_models_is_current(self):
        self.assertEqual(patch_table.MODELS_PAGE.read_text(), patch_table.models_page())

    def test_links_lead_somewhere(self):
        pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
        links = [
            page.parent / link
            for page in pages
            for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
        ]
        self.assertTrue(links)
        self.assertEqual([link for link in links if not link.exists()], [])
