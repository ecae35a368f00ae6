"""Completion scripts, made from the table of verbs. After the options they complete the user's command."""

from shlex import quote

from ompplace._options import Option
from ompplace.cli._verbs import COMMAND, FILE, PIDS, VERBS, WORD

_BASH = """\
_ompplace_offer() { mapfile -t COMPREPLY < <(compgen "$@" -- "$word"); }

_ompplace() {
    local word=${COMP_WORDS[COMP_CWORD]} option=${COMP_WORDS[COMP_CWORD - 1]} flags valued operands choices at
    COMPREPLY=()
    if ((COMP_CWORD == 1)); then
        _ompplace_offer -W '@VERBS@ --help --version'
        return
    fi
    case ${COMP_WORDS[1]} in
@TABLE@
    esac
    # Bash splits --near=gpu:0 into five words.
    for ((at = 2; at < COMP_CWORD; at++)); do
        [[ $operands == command ]] || continue
        case ${COMP_WORDS[at]} in
        --) ((at++)); break ;;
        [=:]) ((at++)) ;;
        -*) [[ " $valued " != *" ${COMP_WORDS[at]} "* || ${COMP_WORDS[at + 1]} == = ]] || ((at++)) ;;
        *) break ;;
        esac
    done
    if [[ $operands == command ]] && { ((at < COMP_CWORD)) || [[ $option == -- ]]; }; then
        if declare -F _command_offset >/dev/null; then
            _command_offset "$at"
        elif ((at == COMP_CWORD)); then
            _ompplace_offer -c
        else
            compopt -o default
        fi
        return
    fi
    [[ $option != = ]] || option=${COMP_WORDS[COMP_CWORD - 2]}
    [[ $word != = ]] || word=
    if [[ " $valued " == *" $option "* ]]; then
        case $option in
@VALUES@
        esac
    elif [[ $word == -* ]]; then
        _ompplace_offer -W "$flags --help"
    else
        case $operands in
        command) _ompplace_offer -c ;;
        pids) _ompplace_offer -W "$(cd /proc && echo [0-9]*)" ;;
        file) compopt -o default ;;
        word) _ompplace_offer -W "$choices" ;;
        esac
    fi
}
complete -F _ompplace ompplace"""

_ZSH = """\
#compdef ompplace
_ompplace() {
    if ((CURRENT == 2)); then
        local verbs=(@VERBS@)
        _describe verb verbs
        return
    fi
    shift words
    ((CURRENT--))
    case $words[1] in
@TABLE@
    esac
}
if [[ $zsh_eval_context[-1] == loadautofunc ]]; then _ompplace "$@"; else compdef _ompplace ompplace; fi"""

_FISH = """\
# Prints where the user's command begins, and fails if it has not.
function __ompplace_command_at
    set -l words (commandline -opc)
    contains -- "$words[2]" @PLANNING@; or return 1
    set -l at 3
    while set -q words[$at]
        if test "$words[$at]" = --
            math $at + 1
            return 0
        else if not string match -q -- '-*' $words[$at]
            echo $at
            return 0
        end
        contains -- $words[$at] @VALUED@; and set at (math $at + 1)
        set at (math $at + 1)
    end
    return 1
end

function __ompplace_in
    set -l words (commandline -opc)
    test "$words[2]" = "$argv[1]"; and not __ompplace_command_at >/dev/null
end

function __ompplace_complete_command
    set -l words (commandline -opc | string escape) (commandline -ct)
    set -l at (__ompplace_command_at)
    complete -C "$words[$at..-1]"
end

complete -c ompplace -f
complete -c ompplace -n '__ompplace_command_at >/dev/null' -a '(__ompplace_complete_command)'
@TABLE@"""


def _filled(template: str, **parts: str) -> str:
    for name, text in parts.items():
        template = template.replace(f"@{name}@", text)
    return template


def _spellings(option: Option) -> list[str]:
    return [option.flag, option.short] if option.short else [option.flag]


def _with_values(options: list[Option]) -> list[str]:
    return [spelling for option in options if option.value for spelling in _spellings(option)]


def _all_options() -> list[Option]:
    return list({flag: each for verb in VERBS.values() for flag, each in verb.by_flag.items()}.values())


def _takes_path(option: Option) -> bool:
    return option.value == "PATH"


def _bash() -> str:
    table, values = [], []
    for name, verb in VERBS.items():
        flags, valued = " ".join(verb.by_flag), " ".join(_with_values(list(verb.by_flag.values())))
        settings = f"choices={quote(' '.join(verb.words))} flags={quote(flags)} valued={quote(valued)}"
        table.append(f"    {name}) operands={verb.operands} {settings} ;;")
    for option in _all_options():
        if option.words:
            values.append(f"        {option.flag}) _ompplace_offer -W {quote(' '.join(option.words))} ;;")
        elif _takes_path(option):
            values.append(f"        {option.flag}) compopt -o default ;;")
    parts = {"TABLE": "\n".join(table), "VALUES": "\n".join(values)}
    return _filled(_BASH, VERBS=" ".join(VERBS), **parts)


def _zsh_specs(option: Option) -> list[str]:
    offer = "_files" if _takes_path(option) else f"({' '.join(option.words)})" if option.words else " "
    value = f":{option.value}:{offer}" if option.value else ""
    description = option.help.replace("[", r"\[").replace("]", r"\]").replace(":", r"\:")
    specs = [f"{option.flag}{'=' if option.value else ''}[{description}]{value}"]
    return [*specs, f"{option.short}+[{description}]{value}"] if option.short else specs


def _zsh() -> str:
    operands = {
        COMMAND: "(-)*:::command:_normal",
        PIDS: "*:process:_pids",
        FILE: ":file:_files",
    }
    table = []
    for name, verb in VERBS.items():
        specs = [spec for option in verb.by_flag.values() for spec in _zsh_specs(option)]
        operands[WORD] = f":word:({' '.join(verb.words)})"
        words = " \\\n        ".join(map(quote, [*specs, "--help", operands[verb.operands]]))
        table.append(f"    {name}) _arguments -S \\\n        {words} ;;")
    verbs = " ".join(quote(f"{name}:{verb.summary}") for name, verb in VERBS.items())
    return _filled(_ZSH, VERBS=verbs, TABLE="\n".join(table))


def _fish_option(option: Option) -> str:
    words = ["-l", option.flag.removeprefix("--"), "-d", option.help]
    if option.short:
        words += ["-s", option.short.removeprefix("-")]
    if option.value:
        words += ["-r", "-F"] if _takes_path(option) else ["-x", "-a", " ".join(option.words)]
    return " ".join(map(quote, words))


def _fish() -> str:
    operands = {
        COMMAND: "-a '(__fish_complete_command)'",
        PIDS: "-a '(__fish_complete_pids)'",
        FILE: "-F",
    }
    table = []
    for name, verb in VERBS.items():
        table.append(f"complete -c ompplace -n '__ompplace_in \"\"' -a {name} -d {quote(verb.summary)}")
        operands[WORD] = f"-a '{' '.join(verb.words)}'"
        for words in (*map(_fish_option, verb.by_flag.values()), "-l help", operands[verb.operands]):
            table.append(f"complete -c ompplace -n '__ompplace_in {name}' {words}")
    planning = " ".join(name for name, verb in VERBS.items() if verb.operands == COMMAND)
    valued = " ".join(_with_values(_all_options()))
    return _filled(_FISH, PLANNING=planning, VALUED=valued, TABLE="\n".join(table))


SCRIPTS = {"bash": _bash, "zsh": _zsh, "fish": _fish}
