// SPDX-License-Identifier: MIT OR GPL-2.0-only
// The stream's filters. They run here, not in user space, so that totals stay exact under sampling.
#pragma once

#include "sighting.h"

enum { MAX_LAYERS = 3, UDP_LENGTH = 8, ETHERTYPE_BRIDGED = 0x6558 };
enum { IP_IN_IP = 4, IP_IPV6 = 41, IP_GRE = 47 };

struct device_id {
	u32 netns, ifindex;
};

struct device_name {
	char text[16];
};

// User space sets their sizes.
MAP(namespaces, MAP_HASH, 1, u32, u8);
MAP(device_names, MAP_HASH, 1, struct device_name, u8);
// A packet that has reached a socket knows only the index of the device that it came through.
MAP(device_ids, MAP_HASH, 1, struct device_id, u8);

static __always_inline bool is_at_wanted_place(const struct record *record)
{
	// A packet that no longer tells its namespace may be one of ours.
	if (settings.filter_netns && !(record->kind.netns ?
					       !!bpf_map_lookup_elem(&namespaces, &record->kind.netns) :
					       !!record->kind.ethertype))
		return false;
	if (!settings.filter_devices)
		return true;
	struct device_name name = {};
	bpf_probe_read_kernel_str(&name, sizeof(name), record->device);
	if (bpf_map_lookup_elem(&device_names, &name))
		return true;
	struct device_id id = { record->kind.netns, record->kind.ifindex };
	return !name.text[0] && bpf_map_lookup_elem(&device_ids, &id);
}

static __always_inline bool is_in_network(const struct address *address, int index)
{
	u32 differing = 0;
#pragma unroll
	for (int i = 0; i < 4; i++)
		differing |= (address->words[i] ^ settings.hosts[index].words[i]) &
			     settings.masks[index].words[i];
	return !differing;
}

static __always_inline void match_layer(struct sighting *sighting)
{
	const struct packet *packet = &sighting->inner;
	if (settings.host_count)
		read_addresses(packet, &sighting->source, &sighting->destination);
	for (int i = 0; i < MAX_CHOICES && i < settings.host_count; i++)
		if (is_in_network(&sighting->source, i) || is_in_network(&sighting->destination, i))
			sighting->host_matches = true;
	for (int i = 0; i < MAX_CHOICES && i < settings.protocol_count; i++)
		if (packet->protocol == settings.protocols[i])
			sighting->protocol_matches = true;
	if (!settings.port_count || !has_ports(packet))
		return;
	u16 ports[2];
	bpf_probe_read_kernel(ports, sizeof(ports), packet->head + packet->transport);
	for (int i = 0; i < MAX_CHOICES && i < settings.port_count; i++)
		if (ports[0] == settings.ports[i] || ports[1] == settings.ports[i])
			sighting->port_matches = true;
}

static __always_inline bool is_listed(const volatile u16 *ports, u16 port)
{
	for (int i = 0; i < MAX_CHOICES && ports[i]; i++)
		if (ports[i] == port)
			return true;
	return false;
}

// Where the IP header starts in a payload of this type; zero if there is none.
static __always_inline u32 ip_within(const struct packet *packet, u32 offset, u16 type)
{
	if (type == ETHERTYPE_BRIDGED) {
		offset += ETHERNET_LENGTH;
		type = be16_at(packet, offset - 2);
	}
	if (type == ETHERTYPE_VLAN) {
		offset += 4;
		type = be16_at(packet, offset - 2);
	}
	return type == ETHERTYPE_IPV4 || type == ETHERTYPE_IPV6 ? offset : 0;
}

// Where the IP packet inside this one starts; zero if it is no tunnel's.
static __always_inline u32 tunnelled_ip(const struct packet *packet)
{
	u32 offset = packet->transport;
	u16 type = ETHERTYPE_BRIDGED;
	if (!offset || packet->protocol == IP_IN_IP || packet->protocol == IP_IPV6)
		return offset;
	if (packet->protocol == IP_GRE) {
		u16 flags = be16_at(packet, offset);
		type = be16_at(packet, offset + 2);
		// A checksum, a key and a sequence number take a word each.
		offset += 4 * (1 + (flags >> 15) + (flags >> 13 & 1) + (flags >> 12 & 1));
	} else if (packet->protocol == IP_UDP) {
		u16 port = be16_at(packet, offset + 2);
		offset += UDP_LENGTH;
		if (is_listed(settings.geneve_ports, port)) {
			type = be16_at(packet, offset + 2);
			offset += (be16_at(packet, offset) >> 8 & 0x3f) * 4;
		} else if (!is_listed(settings.vxlan_ports, port)) {
			return 0;
		} else if (be16_at(packet, offset) & 0x0400 && (u8)be16_at(packet, offset + 2) < 3) {
			type = ETHERTYPE_IPV4; // VXLAN-GPE, with either version of IP
		}
		offset += 8;
	} else {
		return 0;
	}
	return ip_within(packet, offset, type);
}

// Whether each filter matches the packet or one inside it. Leaves the innermost in `inner`.
static __always_inline bool walk_layers(struct sighting *sighting)
{
	sighting->host_matches = !settings.host_count;
	sighting->port_matches = !settings.port_count;
	sighting->protocol_matches = !settings.protocol_count;
	sighting->inner = sighting->outer;
	barrier();
	for (int depth = 1; sighting->inner.version; depth++) {
		match_layer(sighting);
		barrier();
		if (depth == MAX_LAYERS)
			break;
		sighting->next_layer = tunnelled_ip(&sighting->inner);
		barrier();
		if (!sighting->next_layer)
			break;
		parse_ip_at(&sighting->inner, sighting->next_layer);
	}
	barrier();
	return sighting->host_matches && sighting->port_matches && sighting->protocol_matches;
}

static __always_inline bool has_wanted_flow(struct sighting *sighting)
{
	return !(settings.host_count || settings.port_count || settings.protocol_count) ||
	       walk_layers(sighting);
}
