//! `conntrack show` and `conntrack plan`, through the binary.

mod kernel;
mod plan;
mod show;
#[path = "../support/mod.rs"]
mod support;

use std::io::Write;

use support::Outcome;

/// Runs `dropsleuth conntrack` with a line of arguments.
fn conntrack(line: &str) -> Outcome {
    support::dropsleuth(["conntrack"].into_iter().chain(line.split_whitespace()))
}

/// The same, with `FILE` standing for a file that holds `content`.
fn conntrack_on(content: impl AsRef<[u8]>, line: &str) -> Outcome {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(content.as_ref()).unwrap();
    conntrack(&line.replace("FILE", file.path().to_str().unwrap()))
}
