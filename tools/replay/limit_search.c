#include "limit_search.h"

#define MAX_CONFIRMING_ATTEMPTS 64

/* Limits are in steps here. */
struct search {
    const struct limit_question *question;
    struct limit_answer *answer;
    uint64_t last;
    bool gave_up;
};

static bool finishes(struct search *search, uint64_t steps) {
    if (search->gave_up) return false;
    const struct limit_question *question = search->question;
    bool finished = false;
    search->answer->attempts++;
    search->gave_up = !question->attempt(question->user, steps * question->step, &finished);
    return finished && !search->gave_up;
}

/* A limit that finishes, just above one that does not. Zero if none was found. */
static uint64_t find_smallest(struct search *search, uint64_t first) {
    uint64_t failed = first - 1;
    uint64_t passed = 0;
    for (uint64_t stride = 1; !passed;) {
        if (failed >= search->last) return 0;
        if (failed + 1 >= first + SEARCH_SINGLE_STEPS) stride *= 2;
        uint64_t next = stride < search->last - failed ? failed + stride : search->last;
        *(finishes(search, next) ? &passed : &failed) = next;
        search->answer->exact = stride == 1;
    }
    while (passed - failed > 1) {
        uint64_t middle = failed + (passed - failed) / 2;
        *(finishes(search, middle) ? &passed : &failed) = middle;
    }
    return passed;
}

/* Zero if no run of limits that finish begins near `smallest`. */
static uint64_t find_steady(struct search *search, uint64_t smallest) {
    uint64_t steady = smallest;
    for (uint64_t next = smallest + 1;
         next <= steady + SEARCH_CONFIRMATIONS && next <= search->last; next++) {
        if (next - smallest > MAX_CONFIRMING_ATTEMPTS) return 0;
        if (!finishes(search, next)) steady = next + 1;
    }
    return steady <= search->last ? steady : 0;
}

bool limit_search(const struct limit_question *question, struct limit_answer *answer) {
    if (question->floor == 0) {
        *answer = (struct limit_answer){.found = true, .exact = true, .has_steady = true};
        return true;
    }
    *answer = (struct limit_answer){0};
    uint64_t step = question->step;
    struct search search = {question, answer, question->ceiling / step, false};
    answer->smallest = step * find_smallest(&search, (question->floor + step - 1) / step);
    answer->found = answer->smallest > 0;
    if (answer->found) answer->steady = step * find_steady(&search, answer->smallest / step);
    answer->has_steady = answer->steady > 0;
    return !search.gave_up;
}
