// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Counts TCP's retransmissions by peer.
#pragma once

#include "content.h"

enum { RESENT_OPENING, RESENT_DATA, RESENT_STALLED, RESENT_CLOSING };
enum { TCP_SYN_SENT = 2 };

struct resent {
	u8 peer[16];
	u32 netns;
	u16 port; // zero where this end is the server
	u8 family, what;
};

// User space empties it with each read.
struct {
	__uint(type, MAP_HASH);
	__uint(max_entries, 256);
	__type(key, struct resent);
	__type(value, u64);
} resends SEC(".maps");

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct inet_bind_bucket {
	signed char fastreuse;
};

struct inet_connection_sock {
	struct inet_bind_bucket *icsk_bind_hash;
	u8 icsk_backoff;
};
#pragma clang attribute pop

// The kernel marks the ports that `connect` chose. Some clients bind to a port first.
static __always_inline bool is_client(struct sock *sk, u16 peer_port)
{
	return BPF_CORE_READ((struct inet_connection_sock *)sk, icsk_bind_hash, fastreuse) < 0 ||
	       (BPF_CORE_READ(sk, __sk_common.skc_num) >= FIRST_CLIENT_PORT &&
		peer_port < FIRST_CLIENT_PORT);
}

static __always_inline void count_resend(struct sock *sk, struct sk_buff *skb, u32 netns)
{
	struct resent key = { .netns = netns, .family = BPF_CORE_READ(sk, __sk_common.skc_family) };
	if (key.family == AF_INET)
		bpf_core_read(key.peer, 4, &sk->__sk_common.skc_daddr);
	else if (bpf_core_field_exists(sk->__sk_common.skc_v6_daddr))
		bpf_core_read(key.peer, 16, &sk->__sk_common.skc_v6_daddr);

	if (BPF_CORE_READ(sk, __sk_common.skc_state) == TCP_SYN_SENT)
		key.what = RESENT_OPENING;
	else if (!BPF_CORE_READ(skb, len))
		key.what = RESENT_CLOSING;
	else if (BPF_CORE_READ((struct inet_connection_sock *)sk, icsk_backoff))
		key.what = RESENT_STALLED;
	else
		key.what = RESENT_DATA;
	u16 port = bpf_ntohs(BPF_CORE_READ(sk, __sk_common.skc_dport));
	if (key.what == RESENT_OPENING || is_client(sk, port))
		key.port = port;

	u64 none = 0;
	bpf_map_update_elem(&resends, &key, &none, UPDATE_IF_ABSENT);
	u64 *times = bpf_map_lookup_elem(&resends, &key);
	if (times)
		__sync_fetch_and_add(times, 1);
}
