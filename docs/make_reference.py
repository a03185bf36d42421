"""Write the API reference as HTML: python docs/make_reference.py FOLDER"""

import sys
from pathlib import Path

import pdoc
import pdoc.render

import demur

# The names are imported on first use, which pdoc does not see.
vars(demur).update({name: getattr(demur, name) for name in demur.__all__})
pdoc.render.configure(docformat="google")
pdoc.pdoc("demur", output_directory=Path(sys.argv[1]))
