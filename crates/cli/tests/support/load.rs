//! A `-- COMMAND` whose work is done by the test itself, which so knows the truth.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::Outcome;

/// Writes its environment to `asked`, and exits with what the test puts in `answer`.
const SCRIPT: &str = r#"cd "$0"; env >draft; mv draft asked
    for _ in $(seq 6000); do [ -e answer ] && break; sleep 0.02; done
    status=$(cat answer); rm answer; exit "$status""#;

/// Runs dropsleuth with a command that calls `work`, which gets the command's environment and
/// says whether it is to succeed.
pub fn with_load(command: &mut Command, mut work: impl FnMut(&str) -> bool) -> Outcome {
    let folder = tempfile::tempdir().unwrap();
    command.args(["--", "sh", "-c", SCRIPT]).arg(folder.path());
    let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let has_ended = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| {
            let output = child.wait_with_output();
            has_ended.store(true, Ordering::Relaxed);
            output.unwrap().into()
        });
        while !has_ended.load(Ordering::Relaxed) {
            serve(folder.path(), &mut work);
        }
        waiter.join().unwrap()
    })
}

fn serve(folder: &Path, work: &mut impl FnMut(&str) -> bool) {
    let Ok(environment) = fs::read_to_string(folder.join("asked")) else {
        return std::thread::sleep(Duration::from_millis(10));
    };
    fs::remove_file(folder.join("asked")).unwrap();
    fs::write(folder.join("reply"), if work(&environment) { "0" } else { "1" }).unwrap();
    fs::rename(folder.join("reply"), folder.join("answer")).unwrap();
}
