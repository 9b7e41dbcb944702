//! `pcap` on captures of real paths, on other tools' test files, and on bad input.

mod support;

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::Value;
use support::{Outcome, command};
use tempfile::TempDir;

/// A folder of samples that are kept beside the checkout, and what to expect of each.
fn samples(folder: &str) -> Option<(PathBuf, serde_json::Map<String, Value>)> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/samples").join(folder);
    let Ok(expected) = fs::read(folder.join("expected.json")) else {
        let _ = writeln!(std::io::stderr(), "SKIPPED (no {})", folder.display());
        return None;
    };
    Some((folder, serde_json::from_slice(&expected).expect("it is an object")))
}

fn files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files =
        fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    files.sort();
    Ok(files)
}

fn pcap(files: &[PathBuf]) -> Outcome {
    Outcome::of(command(["pcap", "--json"]).args(files))
}

#[test]
fn real_paths_give_the_endpoints_counts_in_either_order() -> Result<()> {
    let Some((folder, cases)) = samples("paths") else { return Ok(()) };
    for (name, expected) in &cases {
        let mut files = files_in(&folder.join(name))?;
        let mut lost = expected["lost_segments"].as_array().cloned().unwrap_or_default();
        for _ in 0..2 {
            let json = pcap(&files).expect_status(i32::from(expected["packets"] != 0)).json();
            let hops = json["hops"].as_array().into_iter().flatten();
            assert_eq!(
                hops.map(|hop| hop["lost_segments"].clone()).collect::<Vec<_>>(),
                lost,
                "{name}"
            );
            assert_eq!(json["findings"][0]["cause"], expected["cause"], "{name}");
            assert_eq!(
                json["findings"][0]["packets"].as_u64().unwrap_or(0),
                expected["packets"],
                "{name}"
            );
            assert_eq!(json["findings"][1], Value::Null, "{name}");
            files.reverse();
            lost.reverse();
        }
    }
    Ok(())
}

#[test]
fn other_tools_files_give_their_counts() {
    let Some((folder, cases)) = samples("public-captures") else { return };
    for (name, expected) in &cases {
        let json = pcap(&[folder.join(name)]).json();
        for key in ["packets", "tcp_packets"] {
            assert_eq!(json["captures"][0][key], expected[key], "{key} of {name}");
        }
        if expected["link_type"] == "nflog" {
            assert!(json["notes"][0].as_str().is_some_and(|it| it.contains("link type 239")));
        }
    }
}

#[test]
fn public_captures_tell_loss_from_what_looks_like_it() {
    let Some((folder, cases)) = samples("public-loss-captures") else { return };
    for (name, expected) in &cases {
        let status = i32::from(expected["loss"] == true);
        let report = pcap(&[folder.join(name)]).expect_status(status).report();
        let lost: u64 = report.losses().filter_map(|finding| finding.packets).sum();
        let bound = |at: usize| expected["packets"][at].as_u64().unwrap_or(0);
        assert!((bound(0)..=bound(1)).contains(&lost), "{name}: {lost}");
        for cause in expected["mention"].as_array().into_iter().flatten() {
            assert!(report.findings.iter().any(|it| cause == it.cause.name()), "{name}: {cause}");
        }
    }
}

#[test]
fn muddled_input_is_named() -> Result<()> {
    let Some((folder, _)) = samples("paths") else { return Ok(()) };
    let (scratch, mut files) = (TempDir::new()?, files_in(&folder.join("plain-loss"))?);
    let other = files_in(&folder.join("merged-and-lost"))?.remove(1);
    pcap(&[files[0].clone(), other]).expect_refusal("share no flow");

    let cut = scratch.path().join("cut.pcap");
    fs::write(&cut, &fs::read(&files[1])?[..100_000])?;
    let outcome = pcap(&[files[0].clone(), cut]);
    assert!(outcome.stderr.contains("cut.pcap is cut short"));
    assert_eq!(outcome.json()["hops"][0]["lost_segments"], 0);

    files.swap(1, 2);
    let outcome = pcap(&files);
    assert!(outcome.stderr.contains("wrong order"));
    assert_eq!(outcome.json()["hops"][1]["lost_segments"], 15);
    Ok(())
}

#[test]
fn the_page_draws_the_loss_and_keeps_names_as_text() -> Result<()> {
    let Some((folder, _)) = samples("paths") else { return Ok(()) };
    let (scratch, files) = (TempDir::new()?, files_in(&folder.join("merged-and-lost"))?);
    let (odd, page) = (scratch.path().join("<script>.pcap"), scratch.path().join("page.html"));
    fs::copy(&files[2], &odd)?;
    let mut command = command(["pcap", "--html"]);
    command.args([&page, &files[0], Path::new("-"), &odd]).stdin(File::open(&files[1])?);
    Outcome::of(&mut command).expect_status(1);
    let page = fs::read_to_string(page)?;
    for part in [
        "Ladder diagram",
        "Sequence plot",
        "<title>lost</title>",
        "&lt;script&gt;",
        "became frame 4",
    ] {
        assert!(page.contains(part), "{part}");
    }
    assert!(!page.contains("<script>"));
    Ok(())
}

#[test]
fn what_is_no_capture_is_refused_by_name() -> Result<()> {
    let scratch = TempDir::new()?;
    let header = [0xa1b2_c3d4_u32, 0x0004_0002, 0, 0, 65_535, 1, 0, 0, u32::MAX, u32::MAX]
        .map(u32::to_le_bytes);
    let cases: [(&str, &[u8], &str); 3] = [
        ("empty", b"", "not a pcap"),
        ("text", b"12:00:00.1 IP 10.0.0.1 > 10.0.0.2", "not a pcap"),
        ("huge", header.as_flattened(), "damaged after frame 0: impossible"),
    ];
    for (name, bytes, words) in cases {
        fs::write(scratch.path().join(name), bytes)?;
        pcap(&[scratch.path().join(name)]).expect_refusal(&format!("{name}: {words}"));
    }
    pcap(&[scratch.path().join("absent")]).expect_refusal("absent");
    pcap(&[scratch.path().to_owned()]).expect_refusal("directory");
    pcap(&["-".into(), "-".into()]).expect_refusal("only once");
    Ok(())
}
