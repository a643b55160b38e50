"""The installed man page and completions, beside the command's --help."""

import os
import pty
import re
import select
import subprocess
import time

import pytest
from user_kit import run

FLAG = r"(?<![\w-])--[a-z][a-z-]*"


@pytest.fixture(scope="module")
def helps(prefix):
    command = prefix / "bin/kintsu"
    names = re.findall(r"^  (\w+) ", run(command, "--help"), re.MULTILINE)
    assert len(names) >= 8
    return {name: run(command, name, "--help") for name in names}


def own_flags(help_text):
    lines = re.findall(r"^(?:Usage:.*|  (?:-\w, )?--\S+)", help_text, re.MULTILINE)
    return {"--help", *re.findall(FLAG, "\n".join(lines))}


def test_the_man_page_is_sound_and_has_every_word_of_the_help(prefix, helps):
    def squeezed(text):
        return re.sub(r".\x08|[\s`]|Usage:", "", text)

    page = prefix / "share/man/man1/kintsu.1.gz"
    assert run("mandoc", "-Tlint", "-Wwarning", page) == ""
    shown = squeezed(run("mandoc", "-Tascii", page))
    for text in helps.values():
        assert squeezed(text) in shown


def bash_offers(prefix, *words):
    script = """source "$0"; COMP_WORDS=(kintsu "$@"); COMP_CWORD=$#
        "$(complete -p kintsu | sed 's/.*-F //; s/ .*//')"; echo "${COMPREPLY[@]}" """
    file = prefix / "share/bash-completion/completions/kintsu"
    return set(run("bash", "-c", script, file, *words).split())


def test_bash_offers_the_commands_and_their_flags(prefix, helps):
    assert bash_offers(prefix, "") == {*helps, "--help", "--version"}
    for name, text in helps.items():
        assert bash_offers(prefix, name, "--") == own_flags(text)


def test_bash_knows_values_and_where_the_program_begins(prefix):
    assert bash_offers(prefix, "replay", "--driver", "") == {"sim", "cuda"}
    assert "mandoc" in bash_offers(prefix, "run", "--limit", "8GiB", "mand")
    assert "mandoc" in bash_offers(prefix, "run", "--option", "stitch", "=", "off", "--", "mand")
    assert bash_offers(prefix, "run", "python", "--") == set()


@pytest.fixture
def zsh_shows(prefix, tmp_path):
    """Gives what a real zsh lists for a line."""
    (tmp_path / ".zshrc").write_text(f"""
        fpath=({prefix}/share/zsh/site-functions $fpath)
        autoload compinit && compinit -u -D
        PS1= LISTMAX=1000
        show() {{ zle list-choices; zle -R; BUFFER='echo E""ND'; zle accept-line }}
        zle -N show && bindkey -e && bindkey '^T' show
        unsetopt always_last_prompt
        echo END""")
    ours, theirs = pty.openpty()
    environment = os.environ | {"ZDOTDIR": str(tmp_path), "TERM": "vt100", "LINES": "200"}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)

    def read_to_the_end():
        text, deadline = "", time.monotonic() + 120
        while not re.search(r"END\r\n.*\x1b\[\?2004h", text, re.DOTALL):
            assert select.select([ours], [], [], max(deadline - time.monotonic(), 0))[0], text
            text += os.read(ours, 65536).decode()
        return re.sub(r"\x1b\[[?\d;]*\w", " ", text)

    def shows(line):
        os.write(ours, line.encode() + b"\x14")
        return read_to_the_end()

    with subprocess.Popen(
        ["zsh", "-di"], env=environment, cwd=tmp_path, start_new_session=True, **streams
    ) as shell:
        try:
            read_to_the_end()
            yield shows
        finally:
            shell.kill()
            os.close(ours)
            os.close(theirs)


def test_zsh_offers_the_commands_their_flags_and_values(zsh_shows, helps):
    assert set(re.findall(r"(\w+) +-- ", zsh_shows("kintsu "))) == set(helps)
    for name, text in helps.items():
        listed = re.findall(rf"{FLAG}(?=(?: +-\S+)* +-- )", zsh_shows(f"kintsu {name} --"))
        assert set(listed) == own_flags(text)
    assert re.search(r"cuda +sim", zsh_shows("kintsu replay --driver "))
    assert "mandoc" in zsh_shows("kintsu run --limit 8GiB mand")
