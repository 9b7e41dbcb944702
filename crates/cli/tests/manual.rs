//! What the manual promises, held against the binary and the tree.

mod support;

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::json;
use support::files::Files;
use support::{Outcome, dropsleuth, schema};

const TOP: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

#[test]
fn generated_pages_are_current() {
    for (page, arguments) in [("causes", "explain --markdown"), ("commands", "manual")] {
        let text = fs::read_to_string(format!("{TOP}/docs/{page}.md")).unwrap();
        let is_current = dropsleuth(arguments.split(' ')).stdout == text;
        assert!(is_current, "run: dropsleuth {arguments} > docs/{page}.md");
    }
}

#[test]
fn links_between_pages_lead_somewhere() {
    let docs = fs::read_dir(format!("{TOP}/docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages = docs.filter(|path| path.extension().is_some_and(|it| it == "md"));
    for page in pages.chain([Path::new(TOP).join("README.md")]) {
        for link in fs::read_to_string(&page).unwrap().split("](").skip(1) {
            let target = link.split([')', '#']).next().unwrap();
            let exists =
                target.starts_with("https://") || page.parent().unwrap().join(target).exists();
            assert!(exists, "{} links to {target}", page.display());
        }
    }
}

#[test]
fn the_schema_takes_a_real_report_and_no_broken_one() {
    let paste = format!("{TOP}/crates/cli/tests/pastes/tap-tx-dropped.txt");
    let report = dropsleuth(["analyze", "--json", &paste]).json();
    assert_eq!(schema::check(&report), Ok(()));
    for (key, value) in [
        ("packets", json!(-1)),
        ("severity", json!("bad")),
        ("place", json!({"pid": "4121"})),
        ("evidence", json!([{"text": "no origin"}])),
        ("unheard_of", json!(1)),
    ] {
        let mut broken = report.clone();
        broken["findings"][0][key] = value;
        assert!(schema::check(&broken).is_err(), "{key}");
    }
}

#[test]
fn bash_completes_commands_and_their_flags() {
    let script = Files::new();
    let path = script.add("script", dropsleuth(["completions", "bash"]).expect_status(0).stdout);
    let complete = r#"source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
        _dropsleuth dropsleuth "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[*]}""#;
    for (typed, offered) in [("dropsleuth diag", "diagnose"), ("dropsleuth trace --wr", "--write")]
    {
        let mut bash = Command::new("bash");
        let outcome = Outcome::of(bash.args(["-c", complete, &path]).args(typed.split(' ')));
        assert_eq!(outcome.stdout.trim(), offered, "{}", outcome.stderr);
    }
}

#[test]
fn the_pure_crates_touch_neither_system_nor_clock() {
    const IMPURE: &[&str] = &[
        "std::fs",
        "std::env",
        "std::process",
        "std::os",
        "Instant",
        "::now()",
        ".elapsed()",
        "UdpSocket",
        "TcpStream",
        "stdin()",
        "stdout()",
        "stderr()",
        "println!",
        "libc",
        "rustix",
        "dropsleuth_linux",
    ];
    for name in ["core", "packets", "conntrack"] {
        for entry in walkdir::WalkDir::new(format!("{TOP}/crates/{name}/src")) {
            let path = entry.unwrap().into_path();
            let source = fs::read_to_string(&path).unwrap_or_default();
            let product = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
            let found = IMPURE.iter().find(|word| product.contains(**word));
            assert_eq!(found, None, "in {}", path.display());
        }
    }
}
