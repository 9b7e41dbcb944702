//! The simulator against real kernels. A refusal is a connect that the client saw fail.

use std::fmt::Write;
use std::net::{TcpListener, TcpStream};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::Result;
use dropsleuth_core::report::Cause;
use dropsleuth_lab::traffic::Barrier;
use dropsleuth_lab::{Link, Netns, Port, needs_root, wait_until};
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use crate::conntrack_on;
use crate::support::{self, BINARY, dropsleuth, only_finding};

const LIMIT: &str = "/proc/sys/net/netfilter/nf_conntrack_max";
const HOLD: &str = "net.netfilter.nf_conntrack_tcp_timeout_time_wait";

/// A client and a server on either side of a firewall.
struct Path {
    client: Port,
    firewall: Port,
    server: Port,
}

impl Path {
    fn new() -> Result<Self> {
        let [client, firewall, server] = ["client", "firewall", "server"].map(Netns::new);
        let (client, firewall, server) = (client?, firewall?, server?);
        let first = Link::ipv4(1, (&client, "eth0"), (&firewall, "eth0"))?;
        let second = Link::ipv4(2, (&firewall, "eth1"), (&server, "eth0"))?;
        firewall.forward()?;
        firewall.nft("table ip t { chain c { type filter hook forward priority 0; ct state established accept; }; }")?;
        for (end, gateway) in [(&client, &first.far), (&server, &second.near)] {
            end.ip(&format!("route add default via {}", gateway.address))?;
            // The ends must not refuse a tuple that they have seen before.
            end.sysctl("net.ipv4.tcp_max_tw_buckets", 0)?;
        }
        Ok(Self { client: first.near, firewall: second.near, server: second.far })
    }

    /// Connects from one port after another, with one SYN each. `next` gets the number of tries
    /// and refusals so far, and tells whether the next connection stays open, or ends the load.
    fn drive(
        &self,
        port: u16,
        mut next: impl FnMut(u16, usize) -> Option<bool> + Send,
    ) -> Result<Vec<Attempt>> {
        let listener = self.server.netns.enter(|| Ok(TcpListener::bind(self.server.at(port))?))?;
        self.client.netns.enter(|| {
            let (barrier, start) = (Barrier::on_this_cpu()?, Instant::now());
            let (mut attempts, mut kept, mut refusals) = (Vec::new(), Vec::new(), 0);
            for index in 0..20_000 {
                let Some(stays) = next(index, refusals) else { break };
                let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
                let socket =
                    rustix::net::socket_with(AddressFamily::INET, SocketType::STREAM, flags, None)?;
                rustix::net::sockopt::set_socket_reuseaddr(&socket, true)?;
                rustix::net::bind(&socket, &self.client.at(10_000 + index))?;
                let at = start.elapsed().as_secs_f64();
                let _in_progress = rustix::net::connect(&socket, &self.server.at(port));
                barrier.pass()?;
                let client = TcpStream::from(socket);
                let refused = client.peer_addr().is_err();
                if !refused {
                    let ends = (client, listener.accept()?);
                    kept.extend(stays.then_some(ends));
                    barrier.pass()?;
                }
                refusals += usize::from(refused);
                attempts.push(Attempt { at, stays, refused });
            }
            Ok(attempts)
        })
    }
}

#[derive(Clone, Copy)]
struct Attempt {
    at: f64,
    stays: bool,
    refused: bool,
}

/// The time of the first refusal, and their number.
fn observed(attempts: &[Attempt]) -> [f64; 2] {
    let refused: Vec<_> = attempts.iter().filter(|attempt| attempt.refused).collect();
    [refused[0].at - attempts[0].at, refused.len() as f64]
}

fn predicted(attempts: &[Attempt], flags: &str) -> [f64; 2] {
    let mut flows = "start,duration,source,source_port,destination,destination_port\n".to_owned();
    for (port, Attempt { at, stays, .. }) in (10_000..).zip(attempts) {
        let duration = if *stays { "1h" } else { "1ms" };
        writeln!(flows, "{at:.6},{duration},10.0.0.1,{port},10.0.0.2,80").unwrap();
    }
    let plan = conntrack_on(flows, &format!("plan --json --policy linux --from FILE {flags}"));
    let row = &plan.expect_status(0).json()["policies"][0];
    ["first_refusal_s", "refused"].map(|key| row[key].as_f64().unwrap())
}

#[track_caller]
fn assert_within_a_tenth(real: [f64; 2], plan: [f64; 2]) {
    println!("first refusal and number refused: kernel {real:?}, plan {plan:?}");
    assert!(real.iter().zip(plan).all(|(real, plan)| (real - plan).abs() <= real / 10.0));
}

/// The port search is random in the kernel and in the plan, so medians of runs are compared.
#[test]
fn nat_exhaustion_is_predicted() -> Result<()> {
    const RUNS: u16 = 5;
    needs_root!(Ok(()));
    let path = Path::new()?;
    path.firewall.netns.sysctl(HOLD, 3600)?;
    path.firewall.netns.nft(&format!(
        "table ip nat {{ chain out {{ type nat hook postrouting priority srcnat
         meta l4proto tcp snat to {}:2000-2159; }}; }}",
        path.firewall.address
    ))?;
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let version: Vec<u32> = release.split(['.', '-']).map_while(|part| part.parse().ok()).collect();
    let allocator = if version >= vec![6, 5] { "linux" } else { "linux-old" };
    let (mut real, mut plans) = (Vec::new(), Vec::new());
    for run in 0..RUNS {
        // Closed connections take half the ports, then more stay open than there are ports.
        let mut attempts = path.drive(80 + run, |index, _| (index < 340).then_some(index >= 80))?;
        // Nothing expires, so only their order matters.
        (0..).zip(&mut attempts).for_each(|(index, attempt)| attempt.at = f64::from(index));
        real.push(observed(&attempts));
        let flags =
            format!("--hold 1h --nat-ports 2000-2159 --nat-policy {allocator} --seed {run}");
        plans.push(predicted(&attempts, &flags));
    }
    let medians = |runs: Vec<[f64; 2]>| {
        [0, 1].map(|figure| {
            let mut values: Vec<_> = runs.iter().map(|run| run[figure]).collect();
            values.sort_by(f64::total_cmp);
            values[values.len() / 2]
        })
    };
    assert_within_a_tenth(medians(real), medians(plans));
    Ok(())
}

/// Puts the host's limit back.
struct Limit(String);

impl Drop for Limit {
    fn drop(&mut self) {
        let _ = std::fs::write(LIMIT, &self.0);
    }
}

fn path_with_small_table(hold_s: u32) -> Result<(Path, Limit)> {
    let is_disposable = std::env::var("DROPSLEUTH_DISPOSABLE_HOST").is_ok_and(|value| value == "1");
    anyhow::ensure!(is_disposable, "run this with scripts/guest.sh");
    let path = Path::new()?;
    let limit = Limit(std::fs::read_to_string(LIMIT)?);
    std::fs::write(LIMIT, "200")?;
    std::fs::write("/proc/sys/net/netfilter/nf_conntrack_buckets", "512")?;
    path.firewall.netns.sysctl(HOLD, hold_s)?;
    Ok((path, limit))
}

#[test]
#[ignore = "shrinks the host's table: run it in a guest"]
fn a_small_table_is_predicted() -> Result<()> {
    const HOLD_S: u32 = 6;
    let (path, _limit) = path_with_small_table(HOLD_S)?;
    let start = Instant::now();
    // Long enough for entries to expire, and to be freed as Linux does it.
    let attempts = path.drive(80, |_, refusals| {
        std::thread::sleep(Duration::from_millis(3));
        (refusals < 1000 || start.elapsed().as_secs() < (2 * HOLD_S + 2).into()).then_some(false)
    })?;
    let flags = format!("--table-size 200 --buckets 512 --hold {HOLD_S}s");
    assert_within_a_tenth(observed(&attempts), predicted(&attempts, &flags));
    Ok(())
}

#[test]
#[ignore = "shrinks the host's table: run it in a guest"]
fn closed_entries_stall_connects_and_diagnose_says_so() -> Result<()> {
    let (path, _limit) = path_with_small_table(10)?;
    // Listing a table needs it, and dropsleuth loads no module itself.
    path.firewall.netns.run("modprobe nf_conntrack_netlink")?;
    let (client, server, address) =
        (&path.client.netns, &path.server.netns, path.server.at(9000).to_string());
    let mut serve = support::command(["probe", "serve", "--listen", &address]);
    let mut serving = server.enter(|| Ok(serve.stdout(Stdio::null()).spawn()?))?;
    let listens =
        wait_until("the server listens", || Ok(server.run("ss -Hltn")?.contains(&address)));
    let probe = format!(
        "ip netns exec {} {BINARY} probe crr {address} --streams 4 --duration 14s --json",
        client.name()
    );
    let line =
        format!("diagnose --no-trace --json --netns {} -- {probe}", path.firewall.netns.name());
    let outcome = dropsleuth(line.split(' '));
    serving.kill()?;
    serving.wait()?;
    listens?;

    let outcome = outcome.expect_status(1);
    let report = outcome.report();
    let finding = only_finding(&report, Cause::CONNTRACK_TABLE_FULL);
    assert!(finding.summary.contains("Closed connections hold"), "{finding:?}");
    let printed = &outcome.stderr[outcome.stderr.find('{').expect("the probe's report")..];
    let probe: serde_json::Value =
        serde_json::Deserializer::from_str(printed).into_iter().next().unwrap()?;
    let probe = &probe["probe"];
    println!("{}\n{probe}", finding.summary);
    assert!(probe["stalls"].as_u64() > Some(0) && probe["latency_us"]["max"].as_f64() >= Some(1e6));
    Ok(())
}
