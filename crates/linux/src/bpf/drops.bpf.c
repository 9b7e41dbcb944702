// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Counts every buffer that passes the kfree_skb tracepoint, and describes a few of them.

#include "kernel.h"
#include "packet.h"
#include "tally.h"

char LICENSE[] SEC("license") = "Dual MIT/GPL";

// The queue has room for this many examples besides the first of every site.
enum { MAX_QUEUED_REPEATS = 1024 };

// trace/layout.rs mirrors these two.
struct socket_state {
	u8 local[16], remote[16];
	u32 queued, limit;
	u16 local_port, remote_port;
	u8 family; // zero when there is no socket
	u8 type, listening, buffer_chosen;
};

struct example {
	struct site site;
	char function[64]; // empty where the kernel cannot tell
	char device[16];
	u8 source[16], destination[16];
	struct socket_state socket;
	u32 length, true_size;
	u16 source_port, destination_port;
	u8 ip_version, ip_protocol, ttl, tcp_flags;
	u8 has_ports, first, padding[6];
};

struct {
	__uint(type, MAP_HASH);
	__uint(max_entries, 1); // set by user space
	__type(key, u32);
	__type(value, u8);
} namespaces SEC(".maps");

// A queue works on kernels from before ring buffers (5.8).
struct {
	__uint(type, MAP_QUEUE);
	__uint(max_entries, 1); // set by user space
	__uint(value_size, sizeof(struct example));
} examples SEC(".maps");

// Wakes user space when a site is new.
struct {
	__uint(type, MAP_RINGBUF);
	__uint(max_entries, 4096);
} doorbell SEC(".maps");

static __always_inline void describe_socket(struct socket_state *state, struct sock *sk)
{
	state->family = BPF_CORE_READ(sk, __sk_common.skc_family);
	state->type = BPF_CORE_READ_BITFIELD_PROBED(sk, sk_type);
	state->local_port = BPF_CORE_READ(sk, __sk_common.skc_num);
	state->remote_port = bpf_ntohs(BPF_CORE_READ(sk, __sk_common.skc_dport));
	if (state->family == AF_INET) {
		bpf_core_read(state->local, 4, &sk->__sk_common.skc_rcv_saddr);
		bpf_core_read(state->remote, 4, &sk->__sk_common.skc_daddr);
	} else if (bpf_core_field_exists(sk->__sk_common.skc_v6_daddr)) {
		bpf_core_read(state->local, 16, &sk->__sk_common.skc_v6_rcv_saddr);
		bpf_core_read(state->remote, 16, &sk->__sk_common.skc_v6_daddr);
	}
	state->buffer_chosen = !!(BPF_CORE_READ_BITFIELD_PROBED(sk, sk_userlocks) & SOCK_RCVBUF_LOCK);
	if (BPF_CORE_READ(sk, __sk_common.skc_state) == TCP_LISTEN) {
		state->listening = true;
		state->queued = BPF_CORE_READ(sk, sk_ack_backlog);
		state->limit = BPF_CORE_READ(sk, sk_max_ack_backlog);
	} else {
		state->queued = BPF_CORE_READ(sk, sk_backlog.rmem_alloc.counter);
		state->limit = BPF_CORE_READ(sk, sk_rcvbuf);
	}
}

static __always_inline void describe_flow(struct example *example, const struct packet *packet)
{
	example->ip_version = packet->version;
	example->ip_protocol = packet->protocol;
	if (packet->version == 4) {
		example->ttl = packet->ip.v4.ttl;
		__builtin_memcpy(example->source, packet->ip.v4.source, 4);
		__builtin_memcpy(example->destination, packet->ip.v4.destination, 4);
	} else {
		example->ttl = packet->ip.v6.hop_limit;
		__builtin_memcpy(example->source, packet->ip.v6.source, 16);
		__builtin_memcpy(example->destination, packet->ip.v6.destination, 16);
	}
	if (has_ports(packet)) {
		struct tcp_header header;
		bpf_probe_read_kernel(&header, sizeof(header), packet->head + packet->transport);
		example->has_ports = true;
		example->source_port = bpf_ntohs(header.source);
		example->destination_port = bpf_ntohs(header.destination);
		example->tcp_flags = header.flags;
	}
}

// Samples thin out fast: the 1st, 4th, 16th... drop of a site on a CPU since the last read.
static __always_inline bool is_sampled(struct tally *tally, const struct control *settings)
{
	if (tally->round != settings->round) {
		tally->round = settings->round;
		tally->events_in_round = 0;
	}
	u32 nth = ++tally->events_in_round;
	return !(nth & (nth - 1)) && (nth & 0x55555555);
}

// Every frame that a switch passes on is marked as for another host, and is wanted all the same.
static __always_inline bool is_being_switched(struct sk_buff *skb, struct net_device *dev,
					      const bool direct)
{
	return READ(dev, ifindex) != READ(skb, skb_iif) ||
	       BPF_CORE_READ_BITFIELD_PROBED(dev, priv_flags) & (IFF_BRIDGE_PORT | IFF_OVS_DATAPATH);
}

static __always_inline u8 audience_of(struct sk_buff *skb, struct net_device *dev,
				      const struct packet *packet, const bool direct)
{
	u8 type = READ_BITS(skb, pkt_type);
	if (type == PACKET_BROADCAST || type == PACKET_MULTICAST || type == PACKET_LOOPBACK ||
	    is_to_ip_group(packet))
		return AUDIENCE_GROUP;
	if (type == PACKET_OTHERHOST && dev && !is_being_switched(skb, dev, direct))
		return AUDIENCE_OTHER_HOST;
	// On the way out, only the Ethernet address shows ARP requests and subnet broadcasts.
	if (dev && packet->data + ETHERNET_LENGTH == packet->network &&
	    READ(dev, type) == ARPHRD_ETHER) {
		u8 first_byte;
		bpf_probe_read_kernel(&first_byte, 1, packet->head + packet->data);
		if (first_byte & 1)
			return AUDIENCE_GROUP;
	}
	return AUDIENCE_UNICAST;
}

static __always_inline u16 ethertype_of(struct sk_buff *skb, struct net_device *dev,
					struct sock *sk, const bool direct)
{
	if (!dev && sk) {
		u16 family = READ(sk, __sk_common.skc_family);
		if (family == AF_UNIX || family == AF_NETLINK)
			return 0;
	}
	return bpf_ntohs(READ(skb, protocol));
}

static __always_inline int count_drop(u64 *arguments, const bool direct)
{
	const struct control *settings = value_of(&control);
	struct sk_buff *skb = (void *)arguments[0];
	if (!settings || !skb)
		return 0;

	struct site site = { .location = arguments[1], .epoch = settings->epoch };
	struct trace_event_raw_kfree_skb *event = NULL;
	struct sock *receiver = NULL;
	if (!settings->withhold_reasons) {
		if (bpf_core_field_exists(event->reason))
			site.reason = *(volatile u64 *)&arguments[2];
		if (bpf_core_field_exists(event->rx_sk))
			receiver = (void *)*(volatile u64 *)&arguments[3];
	}

	struct net_device *dev = device_of(skb, direct);
	struct sock *sk = receiver;
	if (!sk)
		sk = READ(skb, sk);
	site.netns = netns_of(dev, sk, direct);
	site.ethertype = ethertype_of(skb, dev, sk, direct);
	// A packet that no longer tells its namespace may be one of ours.
	if (settings->filter_netns &&
	    (site.netns ? !bpf_map_lookup_elem(&namespaces, &site.netns) : !site.ethertype))
		return 0;

	struct packet packet = {};
	parse(&packet, skb, site.ethertype, direct);
	if (dev)
		site.ifindex = READ(dev, ifindex);
	else
		site.ifindex = READ(skb, skb_iif);
	site.ip_protocol = packet.protocol;
	site.audience = audience_of(skb, dev, &packet, direct);

	// Before delivery, `skb->sk` is the sender.
	bool delivered = was_delivered(&packet);
	if (sk && !((receiver || delivered) && is_full_inet_socket(sk, direct)))
		sk = NULL;
	if (sk)
		site.socket = inode_of(sk, direct);
	if ((sk || delivered) && has_ports(&packet))
		site.port = destination_port(&packet);

	bool first = false;
	u32 segments = segments_of(skb, &packet, direct);
	struct tally *tally = find_tally(&site, settings, &first);
	if (!tally)
		return 0;
	// Atomic, because old kernels let an interrupt enter the program a second time.
	__sync_fetch_and_add(&tally->events, 1);
	if (segments > 1)
		__sync_fetch_and_add(&tally->extra_segments, segments - 1);

	if (!is_sampled(tally, settings) && !first)
		return 0;
	struct usage *used = value_of(&usage);
	if (!used)
		return 0;
	if (!first && (int)(used->repeats_queued - settings->repeats_taken) >= MAX_QUEUED_REPEATS)
		return 0;

	struct example example = { .site = site, .first = first };
	example.length = packet.data + READ(skb, len) - packet.network;
	example.true_size = READ(skb, truesize);
	if (dev)
		bpf_core_read(example.device, sizeof(example.device), &dev->name);
	if (packet.version)
		describe_flow(&example, &packet);
	if (sk)
		describe_socket(&example.socket, sk);
	// This saves reading /proc/kallsyms, which is slow and may hide addresses.
	if (direct && first && bpf_core_enum_value_exists(enum bpf_func_id, BPF_FUNC_snprintf)) {
		static const char symbol[] = "%ps";
		bpf_snprintf(example.function, sizeof(example.function), symbol, &site.location, 8);
	}
	if (bpf_map_push_elem(&examples, &example, 0))
		return 0;
	if (!first)
		__sync_fetch_and_add(&used->repeats_queued, 1);
	else if (direct && bpf_core_enum_value_exists(enum bpf_func_id, BPF_FUNC_ringbuf_output))
		bpf_ringbuf_output(&doorbell, &site.epoch, 1, 0);
	return 0;
}

SEC("tp_btf/kfree_skb")
int dropsleuth_btf(u64 *arguments)
{
	return count_drop(arguments, true);
}

// Uses nothing newer than Linux 5.4.
SEC("raw_tp/kfree_skb")
int dropsleuth_raw(u64 *arguments)
{
	return count_drop(arguments, false);
}
