// One device's tables, as tables.c writes them, and what there was at a moment. Samples, blocks,
// stacks, frames and sites are row numbers.

// The lines of the balance sheet, from the bottom of the timeline up.
const LAYERS = [
    ['requested', 'Live', 'Live blocks, as asked for'],
    ['rounding', 'Rounding', 'What the allocator adds to live blocks'],
    ['pending', 'Pending', 'Freed, but waiting for another stream'],
    ['pooled', 'Free in pools', 'Free, but kept for CUDA graphs and MemPools'],
    ['split', 'Free between blocks', 'Free, between blocks in use (inactive_split)'],
    ['expandable', 'Free, expandable', 'Free, in an expandable segment'],
    ['cached', 'Free, cached', 'Free, in an unused segment that can go back to the driver'],
].map(([key, name, meaning]) => ({key, name, meaning}));

const SITE_COLOURS = [
    '#4c86cf', '#e8913a', '#4fa866', '#d65c5c', '#9772cc', '#3fb0b5', '#d9bb3f', '#dc7fb6',
    '#9c7354', '#93b84a', '#6670c9', '#e8a58c', '#2f7f78', '#b0508a', '#8fbbe8', '#858a3c'
];

// As in layout.c.
function holeKind(segment, size) {
    const isRest = size < segment.size && size <= 2 ** 20 && segment.size > 2 ** 21;
    if (isRest && !segment.expandable) return 'rounding';
    if (segment.pooled) return 'pooled';
    return segment.expandable ? 'expandable' : size === segment.size ? 'cached' : 'split';
}

function rowsAliveAt({born, died}, moment) {
    const rows = [];
    for (let row = 0; row < born.length; row++)
        if (born[row] <= moment && moment < died[row]) rows.push(row);
    return rows;
}

class DeviceHistory {
    constructor(device, tables) {
        Object.assign(this, tables);
        this.device = device;
        this.last = this.samples.moment.length - 1;
        this.key = countBelow(this.samples.moment, device.moment);
        this.layers = device.has_segments ? LAYERS : LAYERS.slice(0, 3);
        this.hasTimes = this.samples.time_us[this.last] > 0;
        this.mostReserved = 0;
        for (let sample = 0; sample <= this.last; sample++)
            this.mostReserved = Math.max(this.mostReserved, this.reserved(sample));
        let calls = 0;
        this.stacks.first = this.stacks.depth.map(depth => (calls += depth) - depth);
        this.mergeSites();
        this.rankSites();
    }

    // Sites that read the same are one to the reader.
    mergeSites() {
        this.siteByText = new Map(this.sites.text.map((text, site) => [text, site]));
        this.stacks.site = this.stacks.site.map(site => this.siteByText.get(this.sites.text[site]));
    }

    // A site keeps its colour at every moment. Those that matter most get different ones.
    rankSites() {
        const {born, died, size} = this.blocks;
        const {moment, events} = this.device;
        const weights = new Float64Array(this.sites.text.length);
        for (let block = 0; block < size.length; block++) {
            const atKey = born[block] <= moment && moment < died[block];
            weights[this.siteOf(block)] +=
                size[block] * (atKey + (died[block] - born[block]) / (events + 1));
        }
        this.colours = [];
        [...weights.keys()]
            .sort((a, b) => weights[b] - weights[a])
            .forEach((site, rank) => this.colours[site] = SITE_COLOURS[rank % SITE_COLOURS.length]);
    }

    reserved(sample) {
        const {requested, rounding, pending, pooled, split, expandable, cached} = this.samples;
        return requested[sample] + rounding[sample] + pending[sample] + pooled[sample] +
               split[sample] + expandable[sample] + cached[sample];
    }

    siteOf(block) {
        return this.stacks.site[this.blocks.stack[block]];
    }

    stepAt(moment) {
        return countUpTo(this.steps.moment, moment);
    }

    // "event 12, step 3"
    when(moment) {
        const step = this.stepAt(moment);
        return `event ${grouped(moment)}${step ? `, step ${grouped(step)}` : ''}`;
    }

    // Innermost first.
    framesOf(stack) {
        const first = this.stacks.first[stack];
        return this.calls.frame.subarray(first, first + this.stacks.depth[stack]);
    }

    frameKind(frame) {
        if (this.frames.is_user[frame]) return 'user';
        return this.frames.is_library[frame] ? 'library' : 'other';
    }

    frameText(frame, wholePath = true) {
        const path = this.names.text[this.frames.file[frame]];
        const name = this.names.text[this.frames.function [frame]];
        const line = this.frames.line[frame];
        const file = wholePath ? path : path.slice(path.lastIndexOf('/') + 1);
        return [file + (line ? `:${line}` : ''), name].filter(Boolean).join(' in ') || 'unknown';
    }

    blocksAt(sample) {
        return rowsAliveAt(this.blocks, this.samples.moment[sample]);
    }

    // The largest first.
    holdersOf(blocks) {
        const holders = new Map();
        for (const block of blocks) {
            const site = this.siteOf(block);
            if (!holders.has(site)) holders.set(site, {site, bytes: 0, count: 0});
            holders.get(site).bytes += this.blocks.size[block];
            holders.get(site).count++;
        }
        return [...holders.values()].sort((a, b) => b.bytes - a.bytes);
    }

    segmentsAt(sample) {
        const {address, size, stream, pooled, expandable} = this.segments;
        return rowsAliveAt(this.segments, this.samples.moment[sample])
            .sort((a, b) => address[a] - address[b])
            .map(row => ({
                     address: address[row],
                     size: size[row],
                     stream: stream[row],
                     pooled: pooled[row],
                     expandable: expandable[row]
                 }));
    }

    // The blocks and holes that fill each segment, in order of address. A hole has a `kind` and no
    // `block`. `strays` counts the blocks that overlap another or lie in no segment.
    layoutAt(sample, blocks) {
        const {address, size, rounding} = this.blocks;
        const sorted = blocks.filter(block => size[block] + rounding[block])
                           .sort((a, b) => address[a] - address[b]);
        const segments = this.segmentsAt(sample);
        const pieces = [];
        let strays = sorted.length;
        let next = 0;
        for (const segment of segments) {
            const end = segment.address + segment.size;
            let at = segment.address;
            const addHole = until => {
                if (until > at)
                    pieces.push({
                        segment,
                        address: at,
                        size: until - at,
                        kind: holeKind(segment, until - at)
                    });
            };
            for (; next < sorted.length && address[sorted[next]] < end; next++) {
                const block = sorted[next];
                const held = size[block] + rounding[block];
                if (address[block] < at || address[block] + held > end) continue;
                addHole(address[block]);
                pieces.push({segment, address: address[block], size: held, block});
                at = address[block] + held;
                strays--;
            }
            addHole(end);
        }
        return {pieces, segmentCount: segments.length, strays};
    }

    // For an input with no segments: the blocks side by side, by site.
    packed(blocks) {
        const {size, rounding} = this.blocks;
        const pieces = [...blocks]
                           .sort((a, b) => this.siteOf(a) - this.siteOf(b))
                           .map(block => ({size: size[block] + rounding[block], block}));
        return {pieces, segmentCount: 0, strays: 0};
    }
}
