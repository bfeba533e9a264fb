"""A job with temporary files and a private argument, and another user's job that goes for them."""

import secrets


class Scene:
    """`gate` is a file that both the test and the first job can reach."""

    def __init__(self, gate):
        self.name = f"volery-test-{secrets.token_hex(4)}"
        self.argument = f"{self.name}-argument"
        files = f"$own /tmp/{self.name} /dev/shm/{self.name}"
        script = f"""
            umask 0; own=$(mktemp)
            for file in {files}; do echo 42 > $file; done
            echo $own
            until [ -e {gate} ]; do sleep 0.1; done
            cat {files}; stat -c %a {files}
        """
        self.command = ["sh", "-ec", script, self.argument]
        self.undisturbed = ["42", "42", "42", "600", "666", "666"]

    def attempts(self, own):
        """A script that prints what it succeeds in, and then `done`. `own` is the `mktemp` file."""
        tries = [
            attempt.format(file)
            for file in (own, f"/tmp/{self.name}", f"/dev/shm/{self.name}")
            for attempt in ("grep 42 {}", "sed -i s/42/13/ {}", "truncate -s 0 {0} -c && ls {0}")
        ]
        tries += [f"chmod 0 {file}" for file in (own, f"/tmp/{self.name}", f"/dev/shm/{self.name}")]
        # The brackets keep this script from finding itself.
        tries.append(f"cat /proc/[0-9]*/cmdline | grep -a {self.name}-[a]rgument")
        lines = (f"if ({it}) >/dev/null 2>&1; then echo '{it}'; fi" for it in tries)
        return "\n".join([*lines, "echo done"])
