//! Ranks a kernel's commits by how closely they touch the code that dropped packets.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::source;
use crate::model::Recording;
use crate::report::Cause;
use crate::text::list;
use crate::view::View;

/// For a cause: the functions that decide on its drops, and the names that their tests turn on.
#[rustfmt::skip]
const CODE: &[(Cause, &str, &str)] = &[
    (Cause::SOFTNET_BACKLOG_FULL, "enqueue_to_backlog process_backlog", "netdev_max_backlog max_backlog input_pkt_queue"),
    (Cause::QDISC_DROP, "__dev_xmit_skb __dev_queue_xmit", "qdisc_drop to_free tx_queue_len"),
    (Cause::BPF_PROGRAM_DROP, "sch_handle_ingress sch_handle_egress do_xdp_generic", "XDP_DROP TC_ACT_SHOT"),
    (Cause::TAP_QUEUE_FULL, "tun_net_xmit tap_handle_frame", "ptr_ring_produce tx_ring tx_queue_len"),
    (Cause::TAP_PHANTOM_FULL, "tap_handle_frame tun_net_xmit", "__ptr_ring_full __skb_array_full ptr_ring_produce"),
    (Cause::BRIDGE_DROP, "br_handle_frame_finish br_handle_frame br_forward", "BR_STATE_FORWARDING should_deliver"),
    (Cause::OVS_UPCALL_LOST, "ovs_dp_upcall queue_userspace_packet", "n_lost"),
    (Cause::OVS_FLOW_DROP, "ovs_dp_process_packet do_execute_actions", "ovs_kfree_skb_reason"),
    (Cause::TUNNEL_GRO_MERGE, "udp_gro_receive udp_gro_complete __skb_udp_tunnel_segment geneve_gro_receive vxlan_gro_receive", "encap_mark SKB_GSO_UDP_TUNNEL_CSUM skb_gro_network_offset"),
    (Cause::TUNNEL_CHECKSUM_OFFLOAD, "udp_set_csum udp_tunnel_xmit_skb udp_manip_pkt", "CHECKSUM_PARTIAL lco_csum"),
    (Cause::MTU_EXCEEDED, "ip_forward ip_exceeds_mtu ip6_forward __dev_forward_skb2", "is_skb_forwardable skb_gso_validate_network_len"),
    (Cause::NO_ROUTE, "ip_route_input_slow ip_error ip6_pkt_drop", "RTN_UNREACHABLE"),
    (Cause::TTL_EXCEEDED, "ip_forward ip6_forward", "ttl hop_limit"),
    (Cause::RP_FILTER, "fib_validate_source __fib_validate_source", "IN_DEV_RPFILTER"),
    (Cause::BAD_CHECKSUM, "udp4_csum_init __skb_checksum_complete", "ip_summed csum_valid"),
    (Cause::IP_REASSEMBLY_FAILURE, "ip_defrag ip_frag_queue ip_expire ip6_frag_queue", "high_thresh max_dist"),
    (Cause::NEIGHBOUR_UNRESOLVED, "__neigh_event_send neigh_invalidate neigh_timer_handler", "arp_queue"),
    (Cause::NEIGHBOUR_TABLE_OVERFLOW, "neigh_alloc neigh_forced_gc", "gc_thresh3 gc_entries"),
    (Cause::FIREWALL_DROP, "nft_do_chain ipt_do_table nf_hook_slow", "NF_DROP"),
    (Cause::CONNTRACK_TABLE_FULL, "__nf_conntrack_alloc early_drop gc_worker", "nf_conntrack_max"),
    (Cause::CONNTRACK_INSERT_RACE, "__nf_conntrack_confirm nf_ct_resolve_clash", "insert_failed chaintoolong"),
    (Cause::NAT_PORT_EXHAUSTION, "nf_nat_l4proto_unique_tuple get_unique_tuple", "nf_nat_used_tuple"),
    (Cause::UDP_RCVBUF_OVERFLOW, "__udp_enqueue_schedule_skb __udp_queue_rcv_skb", "sk_rcvbuf sk_rmem_alloc sysctl_rmem_max truesize"),
    (Cause::UDP_NO_LISTENER, "__udp4_lib_lookup __udp4_lib_rcv __udp6_lib_rcv", "udp_table"),
    (Cause::TCP_RCVBUF_OVERFLOW, "tcp_try_rmem_schedule tcp_add_backlog tcp_prune_queue", "sk_rcvbuf sk_rmem_alloc scaling_ratio"),
    (Cause::LISTEN_QUEUE_OVERFLOW, "tcp_conn_request tcp_v4_syn_recv_sock", "sk_acceptq_is_full sk_max_ack_backlog"),
    (Cause::TCP_MEMORY_PRESSURE, "__sk_mem_raise_allocated tcp_try_rmem_schedule", "sysctl_tcp_mem sk_memory_allocated"),
];

/// Inline functions and the core of the stack matter to every drop.
const ALWAYS_NEAR: [&str; 4] =
    ["include/net", "include/linux/skbuff.h", "include/linux/ptr_ring.h", "net/core"];
/// Points for changing a function, by the calls between it and one that drops.
const BY_DISTANCE: [u32; 3] = [100, 55, 35];
const FOR_NAME: u32 = 30;
const FOR_MENTION: u32 = 25;
const FOR_FILE: u32 = 15;
const FOR_FOLDER: u32 = 3;
/// A commit that touches more files than this is a sweep, and counts half.
const MOST_FILES: usize = 15;

/// Where to look.
#[derive(Debug, Default)]
pub struct Focus {
    pub functions: BTreeSet<String>,
    names: BTreeSet<&'static str>,
    files: BTreeSet<String>,
    /// The functions near those that drop, each with its distance and the function it is near.
    near: BTreeMap<String, (usize, String)>,
}

#[derive(Debug, Serialize)]
pub struct Ranked {
    pub commit: String,
    pub subject: String,
    pub score: u32,
    pub reasons: Vec<String>,
}

impl Focus {
    pub fn add_cause(&mut self, cause: Cause) {
        for (_, functions, names) in CODE.iter().filter(|row| row.0 == cause) {
            self.functions.extend(functions.split(' ').map(str::to_owned));
            self.names.extend(names.split(' '));
        }
    }

    /// Adds the recording's worst loss, or its loss of that cause, and gives the cause.
    pub fn add_recording(&mut self, recording: &Recording, cause: Option<Cause>) -> Option<Cause> {
        let report = crate::diagnose(recording);
        let finding = report.losses().find(|it| cause.is_none_or(|cause| it.cause == cause))?;
        let cited: BTreeSet<&str> =
            finding.evidence.iter().flat_map(|evidence| source::words(&evidence.text)).collect();
        let view = View::new(recording);
        let traced = view.drops.iter().map(|drops| &drops.site.function);
        self.functions.extend(traced.filter(|name| cited.contains(name.as_str())).cloned());
        self.add_cause(finding.cause);
        Some(finding.cause)
    }

    /// Learns the neighbours of the functions, if this file defines any of them.
    pub fn add_source(&mut self, path: &str, text: &str) {
        let defined = source::functions(text);
        for start in self.functions.iter().filter(|name| defined.contains_key(name.as_str())) {
            self.files.insert(path.to_owned());
            let calls = |name: &str| defined.get(name).into_iter().flatten().copied();
            let callers = defined.iter().filter(|(_, calls)| calls.contains(start.as_str()));
            let second = calls(start).flat_map(calls).chain(callers.map(|(name, _)| *name));
            let near = calls(start).map(|name| (name, 1)).chain(second.map(|name| (name, 2)));
            for (name, distance) in near {
                let known = self.near.entry(name.to_owned()).or_insert((distance, start.clone()));
                if distance < known.0 {
                    *known = (distance, start.clone());
                }
            }
        }
    }

    /// The paths whose commits are worth reading; none if no file defines the functions.
    pub fn paths(&self) -> BTreeSet<&str> {
        let always = ALWAYS_NEAR.into_iter().filter(|_| !self.files.is_empty());
        self.files.iter().map(|file| folder(file)).chain(always).collect()
    }

    /// Reads `git log --patch`, in which each commit begins with a NUL and its id on one line,
    /// and then has its message.
    pub fn rank(&self, log: &str) -> Vec<Ranked> {
        let mut ranked: Vec<Ranked> = log.split('\0').filter_map(|it| self.score(it)).collect();
        ranked.sort_by_key(|commit| std::cmp::Reverse(commit.score));
        ranked
    }

    fn score(&self, commit: &str) -> Option<Ranked> {
        let (id, rest) = commit.split_once('\n')?;
        let (message, patch) = rest.split_once("\ndiff --git ").unwrap_or((rest, ""));
        let touched = Touched::by(patch);
        let mut points: Vec<(u32, String)> = Vec::new();
        let by_function = touched.functions.iter().filter_map(|&name| match self.near.get(name) {
            _ if self.functions.contains(name) => Some((BY_DISTANCE[0], format!("changes {name}"))),
            Some((calls, of)) => Some((BY_DISTANCE[*calls], format!("changes {name}, near {of}"))),
            None => None,
        });
        points.extend(by_function.max());
        let names: Vec<_> =
            self.names.iter().filter(|&name| touched.words.contains(name)).collect();
        if !names.is_empty() {
            points.push((FOR_NAME, format!("changes lines with {}", list(names, 3))));
        }
        let mentioned = source::words(message).find(|&word| self.functions.contains(word));
        points.extend(mentioned.map(|name| (FOR_MENTION, format!("mentions {name}"))));
        let by_file = touched.files.iter().filter_map(|&file| match self.files.contains(file) {
            true => Some((FOR_FILE, format!("touches {file}"))),
            false => (self.files.iter().any(|known| folder(known) == folder(file)))
                .then(|| (FOR_FOLDER, format!("touches {}/", folder(file)))),
        });
        points.extend(by_file.max());
        let score: u32 = points.iter().map(|(points, _)| points).sum();
        (score > 0).then(|| Ranked {
            commit: id.trim().to_owned(),
            subject: message.lines().next().unwrap_or_default().to_owned(),
            score: if touched.files.len() > MOST_FILES { score / 2 } else { score },
            reasons: points.into_iter().map(|(_, reason)| reason).collect(),
        })
    }
}

fn folder(file: &str) -> &str {
    file.rsplit_once('/').map_or(".", |(folder, _)| folder)
}

#[derive(Default)]
struct Touched<'a> {
    files: BTreeSet<&'a str>,
    functions: BTreeSet<&'a str>,
    words: BTreeSet<&'a str>,
}

impl<'a> Touched<'a> {
    /// Changes to comments and blank lines touch only the file.
    fn by(patch: &'a str) -> Self {
        let (mut touched, mut inside) = (Self::default(), None);
        for line in patch.lines() {
            if let Some(file) = line.strip_prefix("+++ b/").or(line.strip_prefix("--- a/")) {
                touched.files.insert(file);
            } else if let Some(hunk) = line.strip_prefix("@@ ") {
                inside = hunk.split_once("@@ ").and_then(|(_, title)| source::defined_by(title));
            } else if let Some((sign, code)) = line.split_at_checked(1) {
                inside = source::defined_by(code).or(inside).filter(|_| !code.starts_with('}'));
                if matches!(sign, "+" | "-") && !source::is_comment(code) && !code.trim().is_empty()
                {
                    touched.functions.extend(inside);
                    touched.words.extend(source::words(code));
                }
            }
        }
        touched
    }
}
