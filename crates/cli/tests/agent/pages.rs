//! The page in a real browser, and `top` on a real terminal.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use dropsleuth_core::report::Cause;
use dropsleuth_lab::needs_root;
use rustix::process::{Pid, Signal, kill_process};

use crate::running::{Agent, Scene};
use crate::support::{BINARY, Outcome, command, only_finding, rendered_page};

#[test]
fn the_page_shows_the_timeline_and_keeps_names_as_text() {
    needs_root!();
    let scene = Scene::new("<u>x");
    let agent = Agent::start(&mut scene.command());
    let truth = scene.burst();
    agent.catch_up();
    let page = rendered_page(&format!("{}/?since=5m", agent.url));
    let heading = format!("<h1>{truth} packets lost: UDP receive buffer full</h1>");
    for part in
        [&heading, "udp-rcvbuf-overflow</title></rect>", "<h2>Incidents", "page\">5m", "&lt;u&gt;x"]
    {
        assert!(page.contains(part), "no {part} in {page}");
    }
    assert!(!page.contains("<u>"));
}

#[test]
fn top_watches_without_an_agent_and_ends_with_a_report() {
    needs_root!();
    let scene = Scene::new("eth0");
    let mut top = command([
        "top",
        "--interval",
        "100ms",
        "--since",
        "5m",
        "-d",
        "2m",
        "--netns",
        scene.server.name(),
    ]);
    let mut top = top.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(top.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.any(|line| line.starts_with("No loss found")));
    let truth = scene.burst();
    assert!(
        lines.any(
            |line| line.contains(&format!(" {truth} ")) && line.contains("udp-rcvbuf-overflow")
        )
    );
    kill_process(Pid::from_child(&top), Signal::INT).unwrap();
    assert!(lines.collect::<String>().contains(&format!("LOSS  {truth} packets")));
    assert_eq!(top.wait().unwrap().code(), Some(1));
}

#[test]
fn top_follows_an_agent_and_gives_the_terminal_back() {
    needs_root!();
    let scene = Scene::new("eth0");
    let agent = Agent::start(&mut scene.command());
    let truth = scene.burst();
    agent.catch_up();
    let once = Outcome::of(&mut command([
        "top", "--agent", &agent.url, "--since", "5m", "-d", "1ms", "--json",
    ]));
    assert_eq!(only_finding(&once.report(), Cause::UDP_RCVBUF_OVERFLOW).packets, Some(truth));

    let line = format!("stty -g; '{BINARY}' top --agent {} --since 5m -d 2m; stty -g", agent.url);
    let mut terminal = Command::new("script");
    terminal.args(["-qc", &line, "/dev/null"]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut terminal = terminal.spawn().unwrap();
    let mut lines = BufReader::new(terminal.stdout.take().unwrap()).lines().map(Result::unwrap);
    let modes = lines.next().unwrap();
    assert!(lines.any(|line| line.contains('>') && line.contains("udp-rcvbuf-overflow")));
    terminal.stdin.as_mut().unwrap().write_all(b"q").unwrap();
    let rest: Vec<_> = lines.collect();
    assert!(rest.concat().contains("\x1b[?1049l"));
    assert_eq!(rest.last(), Some(&modes));
    terminal.wait().unwrap();
}
