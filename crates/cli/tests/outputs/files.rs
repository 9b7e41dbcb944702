//! Output files.

use std::os::unix::fs::MetadataExt;

use super::*;

fn with_recording() -> Files {
    let files = Files::new();
    shell(&files, r#"dropsleuth analyze "$PASTE" --save in.drops"#).expect_status(1);
    files
}

#[test]
fn an_output_replaces_no_input_no_other_output_and_no_foreign_file() {
    let files = with_recording();
    let prepare = r"mkdir sub; ln in.drops hard; ln -s in.drops soft; ln -s . here; ln -s new dangling
        cp in.drops sub/; echo mine >notes; echo '<!DOCTYPE html><title>Mine</title>' >mine.html
        printf '\n\r\r\n' >one.pcapng; ln -s one.pcapng link.pcapng";
    shell(&files, prepare).expect_status(0);
    let state = || shell(&files, "find . -type f | sort | xargs sha256sum").stdout;
    let before = state();
    for (line, words) in [
        ("analyze in.drops --html in.drops", "in.drops: this command also reads"),
        ("analyze in.drops --save sub/../in.drops", "also reads or writes it, as in.drops"),
        ("analyze in.drops --save here/hard", "also reads"),
        ("analyze soft --save in.drops", "also reads"),
        ("analyze - --save in.drops <in.drops", "standard input"),
        ("analyze sub --save sub/in.drops", "a part of the input sub"),
        ("analyze in.drops --save new --html ./new", "also reads or writes"),
        ("analyze in.drops --html mine.html", "mine.html: it exists and is not a page"),
        ("analyze in.drops --html dangling", "symbolic link"),
        ("pcap --html one.pcapng two.pcapng", "one.pcapng: it exists and is not a page"),
        ("diff in.drops soft --html hard", "also reads"),
        ("diagnose --netns none --save notes", "notes: it exists and is not a recording"),
        ("diagnose --netns none --save soft", "symbolic link"),
        ("history --state-dir none --save notes", "notes: it exists"),
        ("trace --netns none --write in.drops", "is not a pcapng capture"),
        ("trace --netns none --write link.pcapng", "symbolic link"),
        ("probe combine none in.drops --save notes", "is not a JSON report"),
        ("tune plan --from in.drops --out hard", "also reads"),
        ("tune plan --from in.drops --out notes", "is not a plan"),
        ("tune --html new plan --from in.drops --out new", "also reads or writes"),
        ("conntrack plan --from notes --html notes", "also reads"),
    ] {
        shell(&files, &format!("dropsleuth {line}")).expect_refusal(words);
        assert_eq!(state(), before, "{line}");
    }
}

#[test]
fn an_output_is_private_also_where_it_replaces_its_own_kind() {
    let files = with_recording();
    for (line, status) in [
        ("analyze in.drops --html", 1),
        ("analyze in.drops --save", 1),
        ("tune plan --from in.drops --out", 0),
    ] {
        // As `mktemp` leaves it.
        let out = files.add("out", "");
        for _ in 0..2 {
            shell(&files, &format!("umask 0; chmod 666 out; dropsleuth {line} out"))
                .expect_status(status);
            assert_eq!(fs::metadata(&out).unwrap().mode() & 0o777, 0o600, "{line}");
        }
    }
}

#[test]
fn pipes_and_standard_output_are_written_to() {
    let files = with_recording();
    for end in ["/dev/stdout", "/dev/stdout >both; cat both", ">(cat)", "/dev/fd/3 3>&1"] {
        let printed = shell(&files, &format!("dropsleuth analyze in.drops --html {end}")).stdout;
        assert!(printed.contains("LOSS") && printed.contains("</html>"), "{end}: {printed}");
    }
}

#[test]
fn a_trace_saves_headers_alone_unless_asked_for_more() {
    needs_root!();
    let (files, netns) = (Files::new(), Netns::new("headers").unwrap());
    netns.ip("link set lo up").unwrap();
    for (more, has_payload) in [("", false), ("--snaplen 200", true)] {
        let line = format!(
            "touch t.pcapng; chmod 644 t.pcapng; dropsleuth trace --netns {0} -w t.pcapng {more} --json \
             -- ip netns exec {0} bash -c 'echo password >/dev/udp/127.0.0.1/9'",
            netns.name()
        );
        assert_eq!(shell(&files, &line).json()["trace"]["written"], 1);
        let saved = fs::read(files.path("t.pcapng")).unwrap();
        assert_eq!(saved.windows(4).any(|it| it == b"pass"), has_payload);
        assert_eq!(fs::metadata(files.path("t.pcapng")).unwrap().mode() & 0o777, 0o600);
    }
}
