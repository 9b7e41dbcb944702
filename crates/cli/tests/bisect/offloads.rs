//! The search over real devices.

use std::os::unix::process::CommandExt;

use dropsleuth_lab::wait_until;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::*;

struct Path {
    link: Link,
    state: tempfile::TempDir,
}

impl Path {
    fn new() -> Self {
        let (near, far) = (Netns::new("near").unwrap(), Netns::new("far").unwrap());
        let link = Link::ipv4(1, (&near, "v0"), (&far, "v1")).unwrap();
        far.run("ethtool -K v1 gro on rx off").unwrap();
        Self { link, state: tempfile::tempdir().unwrap() }
    }

    fn bisect(&self) -> Command {
        let mut bisect = command(["bisect", "offloads", "--yes", "--json", "--state-dir"]);
        bisect.arg(self.state.path());
        for port in [&self.link.near, &self.link.far] {
            bisect.args(["--at", &format!("{}:{}", port.netns.name(), port.device)]);
        }
        bisect
    }

    fn offloads(&self) -> [String; 2] {
        let show =
            |port: &dropsleuth_lab::Port| port.netns.run(&format!("ethtool -k {}", port.device));
        [&self.link.near, &self.link.far].map(|port| show(port).unwrap())
    }

    /// `is_broken` sees what `ethtool -k` shows for both ends.
    fn search(&self, mut is_broken: impl FnMut(&str, &str) -> bool) -> Outcome {
        let before = self.offloads();
        let outcome = with_load(&mut self.bisect(), |_| {
            let [near, far] = self.offloads();
            !is_broken(&near, &far)
        });
        assert_eq!(self.offloads(), before);
        outcome
    }
}

fn culprits(result: &Value) -> Vec<String> {
    let word = |value: &Value| value.as_str().unwrap().to_owned();
    let all = result["culprits"].as_array().unwrap().iter();
    all.map(|culprit| word(&culprit["device"]) + " " + &word(&culprit["feature"])).collect()
}

const TSO: &str = "tcp-segmentation-offload: on";
const GRO: &str = "generic-receive-offload: on";

#[test]
fn an_offload_is_told_from_those_that_it_needs() {
    needs_root!();
    let path = Path::new();
    for (shown, name) in [(TSO, "v0 tso"), ("\nscatter-gather: on", "v0 sg")] {
        let result = path.search(|near, _| near.contains(shown)).expect_status(0).json();
        assert_eq!(culprits(&result), [name]);
        assert_eq!(result["culprits"][0]["netns"], path.link.near.netns.name());
    }
}

#[test]
fn several_culprits_are_found_whether_they_act_alone_or_together() {
    needs_root!();
    let path = Path::new();
    let alone = path.search(|near, far| near.contains(TSO) || far.contains(GRO)).json();
    let together = path.search(|near, far| near.contains(TSO) && far.contains(GRO)).json();
    for (result, sets) in [(alone, 2), (together, 1)] {
        assert_eq!(culprits(&result), ["v0 tso", "v1 gro"]);
        assert_eq!(result["sets"].as_array().unwrap().len(), sets);
    }
}

#[test]
fn a_test_that_tells_nothing_blames_nothing() {
    needs_root!();
    let path = Path::new();
    path.search(|_, _| false).expect_refusal("passes as things are");
    path.search(|_, _| true).expect_refusal("not to blame");
    Outcome::of(path.bisect().args(["--", "no-such-program"])).expect_refusal("cannot run");
    Outcome::of(path.bisect().args(["--at", "no-such0", "--", "true"])).expect_refusal("no device");
}

#[test]
fn settings_come_back_after_ctrl_c_and_after_a_kill() {
    needs_root!();
    let path = Path::new();
    let before = path.offloads();
    // It fails at once the first time, and then waits for as long as its parent lives.
    let script = r#"mkdir "$0" 2>/dev/null && exit 1; touch "$0/waits"
        for _ in $(seq 1200); do kill -0 $PPID 2>/dev/null || break; sleep 0.05; done"#;
    for signal in [Signal::INT, Signal::KILL] {
        let mark = path.state.path().join(signal.as_raw().to_string());
        let mut bisect = path.bisect();
        let bisect = bisect.args(["--", "sh", "-c", script]).arg(&mark).process_group(0);
        let mut bisect = bisect.spawn().unwrap();
        wait_until("the second trial runs", || Ok(mark.join("waits").exists())).unwrap();
        assert_ne!(path.offloads(), before);
        kill_process(Pid::from_child(&bisect), signal).unwrap();
        if bisect.wait().unwrap().code() != Some(2) {
            assert_eq!(signal, Signal::KILL);
            let mut undo = command(["tune", "undo", "--yes", "--state-dir"]);
            Outcome::of(undo.arg(path.state.path())).expect_status(0);
        }
        assert_eq!(path.offloads(), before);
    }
}

#[test]
#[ignore = "needs Geneve, and a kernel with the bug: Debian's 6.1"]
fn gro_on_the_forwarding_node_is_named_in_the_geneve_collapse() {
    let path = dropsleuth_lab::Overlay::new("geneve id 42 udpcsum").unwrap();
    let node = path.node();
    node.ip("link add other0 up type geneve id 43 remote 10.77.2.2 udpcsum").unwrap();
    let ports = [&path.entry.near, &path.entry.far, &path.exit.near, &path.exit.far];
    for port in ports {
        port.netns.run(&format!("ethtool -K {} gro on", port.device)).unwrap();
    }
    node.run("ethtool -K out0 gro off").unwrap();
    // A veth would vouch for checksums that it never looked at.
    path.server.netns.run("ethtool -K eth0 rx off").unwrap();
    let (before, state) = (node.run("ethtool -k in0").unwrap(), tempfile::tempdir().unwrap());

    let mut serve = command(["probe", "serve", "--listen", "0.0.0.0:7007"]);
    let mut server = path.server.netns.enter(|| Ok(serve.spawn()?)).unwrap();
    let listens = || Ok(path.server.netns.run("ss -ltn")?.contains(":7007"));
    wait_until("the server listens", listens).unwrap();
    let mut bisect = command(["bisect", "offloads", "--yes", "--json", "--duration", "3s"]);
    bisect.args(["--bulk", &path.server.at(7007).to_string(), "--from", path.client.netns.name()]);
    for port in ports {
        bisect.args(["--at", &format!("{}:{}", port.netns.name(), port.device)]);
    }
    let outcome = Outcome::of(bisect.arg("--state-dir").arg(state.path()));
    server.kill().unwrap();
    server.wait().unwrap();

    eprint!("{}", outcome.stderr);
    let result = outcome.expect_status(0).json();
    assert_eq!(
        result["culprits"],
        json!([{"netns": node.name(), "device": "in0", "feature": "gro"}])
    );
    assert!(result["trials"].as_u64().unwrap() <= 12);
    assert_eq!(node.run("ethtool -k in0").unwrap(), before);
}
