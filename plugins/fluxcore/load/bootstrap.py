"""Make `rverify` importable in Flux's Python, without putting the rest of its virtual environment on the path.

Run with a module's name, it is also how the `rverify` command runs code that needs Flux's bindings.
"""

import importlib.util
import os
import sys

if "rverify" not in sys.modules:
    package = os.path.abspath(os.path.join(os.path.dirname(__file__), "..", "..", ".."))
    if not os.path.exists(os.path.join(package, "__init__.py")):
        package = os.path.join(package, "rverify")  # a checkout, where plugins/ lies beside the package
    spec = importlib.util.spec_from_file_location("rverify", os.path.join(package, "__init__.py"))
    assert spec is not None
    assert spec.loader is not None
    sys.modules["rverify"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["rverify"])

if __name__ == "__main__":
    importlib.import_module(sys.argv[1]).main()
