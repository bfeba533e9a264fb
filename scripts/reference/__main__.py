from scripts.reference.files import DOCS, contents

for name, text in contents().items():
    (DOCS / name).write_text(text)
