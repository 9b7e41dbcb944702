//! Other tools' own tables, in their other layouts and where they only look like loss.

use dropsleuth_core::report::{Cause, Severity};

use super::{TextReader, diagnose_all, expect};

const FIREWALL: Cause = Cause::FIREWALL_DROP;

#[test]
fn iptables_is_read_in_each_layout_and_twice_as_an_increase() {
    let saved = |dropped| {
        format!(
            "*filter\n:INPUT DROP [5:300]\n[{dropped}:900] -A INPUT -p tcp -j DROP\n[70:900] -A INPUT -j ACCEPT\nCOMMIT\n"
        )
    };
    expect(&saved(9), &[(FIREWALL, Some(14))]);
    expect(&(saved(9) + &saved(12)), &[(FIREWALL, Some(3))]);
    expect("-P INPUT DROP -c 4 200\n-A INPUT -p udp -c 6 300 -j REJECT\n", &[(FIREWALL, Some(10))]);
    expect("2 15 900 DROP 6 -- eth0 * 0.0.0.0/0 0.0.0.0/0 tcp dpt:22\n", &[(FIREWALL, Some(15))]);
    let policy = |tool, packets| {
        format!("$ {tool} -vnL\nChain INPUT (policy DROP {packets} packets, 90 bytes)\n")
    };
    expect(&(policy("iptables", 2) + &policy("ip6tables", 7)), &[(FIREWALL, Some(9))]);
}

#[test]
fn a_jump_counts_only_if_its_chain_drops_everything() {
    let ruleset = |first| {
        format!(
            "table ip t {{\nchain in {{\ncounter packets 8 bytes 90 jump out\n}}\nchain out {{\n{first}\ndrop\n}}\n}}\n"
        )
    };
    expect(&ruleset("log prefix \"no accept \""), &[(FIREWALL, Some(8))]);
    expect(&ruleset("tcp dport 22 accept"), &[]);
}

#[test]
fn a_logged_packet_is_lost_only_if_the_prefix_says_so() {
    let line = |prefix, to| {
        format!("[ 12.5] {prefix} IN=eth0 OUT= SRC=192.0.2.1 DST={to} PROTO=UDP DPT=53\n")
    };
    expect(&line("filter_IN_public_REJECT:", "192.0.2.2"), &[(FIREWALL, None)]);
    expect(&line("[UFW BLOCK]", "224.0.0.251"), &[]);
    expect(&line("[UFW ALLOW]", "192.0.2.2"), &[]);
    expect(&line("seen", "192.0.2.2"), &[]);
}

#[test]
fn only_loss_that_lasts_to_the_last_hop_is_loss() {
    let hops = |last| {
        format!(
            "1.|-- a.example 30.0% 10 1.0 1.0 1.0 1.0 0.0\n2.|-- b.example {last} 10 1.0 1.0 1.0 1.0 0.0\n"
        )
    };
    expect(&hops("20.0%"), &[(Cause::PATH_LOSS, Some(2))]);
    assert_eq!(expect(&hops("0.0%"), &[]).findings[0].cause, Cause::ICMP_RATE_LIMIT);
}

#[test]
fn each_vendors_output_drops_are_read() {
    for text in [
        "Ethernet1/1 is up\n0 lost carrier 0 no carrier 0 babble 41 output discard\n",
        "Ethernet3 is up, line protocol is up (connected)\n0 late collision, 0 deferred, 41 output discards\n",
        "Physical interface: xe-0/0/1, Enabled, Physical link is Up\nCarrier transitions: 1, Errors: 0, Drops: 41, Collisions: 0\n",
    ] {
        expect(text, &[(Cause::SWITCH_OUTPUT_DROP, Some(41))]);
    }
}

#[test]
fn a_syn_that_was_refused_or_recorded_twice_was_not_lost() {
    let syn = |time| {
        format!("10:00:{time} IP 192.0.2.1.4000 > 192.0.2.2.80: Flags [S], seq 7, length 0\n")
    };
    let reset = "10:00:01.1 IP 192.0.2.2.80 > 192.0.2.1.4000: Flags [R.], seq 0, length 0\n";
    expect(&(syn("01.0") + &syn("02.0")), &[(Cause::PATH_LOSS, None)]);
    expect(&(syn("01.0") + &syn("01.00002")), &[]);
    expect(&(syn("01.0") + reset + &syn("01.6")), &[]);
}

#[test]
fn an_sosreports_log_is_only_a_risk_and_one_message_hides_no_other() {
    let log = "IPVS: rr: TCP 192.0.2.1:80 - no destination available\n".repeat(1500)
        + "NETDEV WATCHDOG: eth0 (igb): transmit queue 0 timed out\n";
    let mut reader = TextReader::of_one_moment();
    crate::pieces::search_log(&mut reader, &mut log.as_bytes(), "dmesg").unwrap();
    let findings = diagnose_all(&reader.finish().recordings).findings;
    let severities: Vec<_> = findings.iter().map(|finding| finding.severity).collect();
    assert_eq!(severities, [Severity::Risk; 2]);
}
