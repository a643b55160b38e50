// PyTorch allocates a cuBLAS workspace at a stream's first matrix product, and uses it for all
// later ones there. If it took the tag of that first product, other work would fault while the tag
// sleeps.
#pragma once

#include "routes.hpp"

#include <array>
#include <cstring>
#include <dlfcn.h>
#include <execinfo.h>
#include <unordered_map>

namespace kintsu {

// Lifts the thread's tag for a scope, if the request that `caller` is making is for a workspace.
class WorkspaceGuard {
  public:
    explicit WorkspaceGuard(const void *caller) {
        if (kintsu_framework_is_tagging() && is_for_workspace(caller))
            check(kintsu_set_tag(nullptr, &tag_));
    }
    WorkspaceGuard(const WorkspaceGuard &) = delete;
    WorkspaceGuard &operator=(const WorkspaceGuard &) = delete;
    ~WorkspaceGuard() {
        if (tag_) (void)kintsu_set_tag(tag_, nullptr);
    }

  private:
    // Code that calls the allocator for a workspace calls it for nothing else, but its own name is
    // hidden. getCurrentCUDABlasHandle and getCUDABlasLtWorkspace are at most two frames above it.
    [[gnu::noinline]] static bool is_for_workspace(const void *caller) {
        static thread_local std::unordered_map<const void *, bool> known;
        auto [answer, is_new] = known.try_emplace(caller);
        if (!is_new) return answer->second;
        std::array<void *, 8> frames{};
        auto *end = frames.begin() + backtrace(frames.data(), frames.size());
        auto *first = std::find(frames.begin(), end, caller);
        answer->second = std::any_of(first, first + std::min(end - first, 3L), [](void *frame) {
            Dl_info found{};
            return dladdr(frame, &found) && found.dli_sname &&
                   std::strstr(found.dli_sname, "CUDABlas");
        });
        return answer->second;
    }

    const char *tag_ = nullptr;
};

} // namespace kintsu
