// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Looks into the ring of a tun, tap or macvtap at the moment that it refuses a packet.
#pragma once

#include "kernel.h"

enum { RING_UNSEEN, RING_FULL, RING_HAD_ROOM };
enum { MAX_TAP_QUEUES = 256 };

// These drivers are often modules. Relocating against their types would load every module's BTF at
// start-up, and fail for one that is loaded later, so user space supplies the offsets.
struct driver_layout {
	u32 queues, count; // in the device's private data
	u32 ring;          // in a queue; zero while unknown
};

struct ring_layout {
	u32 full_reason; // zero where the kernel has none
	u32 kind, private_data;
	u32 producer, consumer, size, slots;
	struct driver_layout tun, macvtap;
};

struct ring_state {
	u32 size, used;
	u16 queue, queues;
	u32 other_cpu; // plus one
};

struct ring {
	struct ring_state state;
	u64 address, slots;
	u32 producer;
};

// Eight bytes from anywhere; zero if they cannot be read.
static __always_inline u64 peek(u64 address, const bool direct)
{
	u64 value;
	if (CAN_CAST)
		return CAST(struct __kernel_timespec, (void *)address)->tv_sec;
	bpf_probe_read_kernel(&value, sizeof(value), (void *)address);
	return value;
}

static __always_inline u32 peek_u32(u64 address, const bool direct)
{
	union {
		u64 wide;
		u32 first;
	} value = { .wide = peek(address, direct) };
	return value.first;
}

// The verifier allows no arithmetic on a typed pointer, but forgets the type of one kept in a map.
static __always_inline u64 address_of(struct ring *ring, const void *pointer)
{
	*(volatile u64 *)&ring->address = (u64)pointer;
	return *(volatile u64 *)&ring->address;
}

// Leaves the address of the packet's ring in `ring`, chosen as the driver chooses it.
static __always_inline bool find_ring(struct ring *ring, struct sk_buff *skb, struct net_device *dev,
				      const struct ring_layout *layout, const bool direct)
{
	u64 ops = address_of(ring, READ(dev, rtnl_link_ops));
	if (!ops)
		return false;
	union {
		u64 word;
		char text[8];
	} kind = { .word = peek(peek(ops + layout->kind, direct), direct) };
	const struct driver_layout *driver;
	u32 index = READ(skb, queue_mapping);
	u64 private;
	if (kind.text[0] == 't' && kind.text[1] == 'u' && kind.text[2] == 'n' && !kind.text[3]) {
		driver = &layout->tun;
		private = address_of(ring, dev) + layout->private_data;
	} else if ((kind.text[3] == 'v' && kind.text[4] == 't' && kind.text[6] == 'p') || // macvtap
		   (kind.text[2] == 'v' && kind.text[3] == 't' && kind.text[5] == 'p')) { // ipvtap
		driver = &layout->macvtap;
		private = address_of(ring, READ(dev, rx_handler_data));
		// A receive queue is recorded as its number plus one.
		index = READ(skb, hash) ?: index - !!index;
	} else {
		return false;
	}
	u32 queues = peek_u32(private + driver->count, direct);
	if (!driver->ring || !queues || queues > MAX_TAP_QUEUES)
		return false;
	index %= queues;
	ring->state.queue = index;
	ring->state.queues = queues;
	u64 queue = peek(private + driver->queues + index * sizeof(void *), direct);
	ring->address = queue + driver->ring;
	return queue;
}

// The slot that was filled `age` packets ago.
static __always_inline u64 slot(const struct ring *ring, u32 age, const bool direct)
{
	u32 index = (ring->producer + ring->state.size - age) % ring->state.size;
	return peek(ring->slots + index * sizeof(void *), direct);
}

// The two ends meet when the ring is empty and when it is full, and move while we read them. The
// slot halfway round is in use exactly when the ring is over half full, whatever moves meanwhile.
static __always_inline u8 sample_ring(struct ring *ring, struct sk_buff *skb, struct net_device *dev,
				      const struct ring_layout *layout, const bool direct)
{
	if (!find_ring(ring, skb, dev, layout, direct))
		return RING_UNSEEN;
	barrier();
	ring->state.size = peek_u32(ring->address + layout->size, direct);
	ring->slots = peek(ring->address + layout->slots, direct);
	ring->producer = peek_u32(ring->address + layout->producer, direct);
	barrier();
	if (!ring->state.size || !ring->slots)
		return RING_UNSEEN;
	return slot(ring, ring->state.size / 2 + 1, direct) ? RING_FULL : RING_HAD_ROOM;
}

// The details, for the few drops that become examples.
static __always_inline void describe_ring(struct ring *ring, u8 verdict,
					  const struct ring_layout *layout)
{
	const bool direct = false;
	u32 consumer = peek_u32(ring->address + layout->consumer, direct);
	ring->producer = peek_u32(ring->address + layout->producer, direct);
	u32 used = (ring->producer + ring->state.size - consumer) % ring->state.size;
	ring->state.used = verdict == RING_FULL && used < ring->state.size / 4 + 1 ? ring->state.size : used;
	ring->state.other_cpu = 0;
	struct sk_buff *newest = (void *)slot(ring, 1, direct);
	if (bpf_core_field_exists(newest->alloc_cpu) && newest)
		ring->state.other_cpu = BPF_CORE_READ(newest, alloc_cpu) + 1;
}
