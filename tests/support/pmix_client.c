/* A plain PMIx client of two ranks: a lookup that must wait, one that times out, and a get with no collecting fence. */
#include <pmix.h>
#include <stdio.h>

static pmix_status_t look_up(const char *key, int seconds, pmix_pdata_t *found) {
    pmix_info_t how[2];
    int all = 0;
    PMIX_PDATA_CONSTRUCT(found);
    PMIX_LOAD_KEY(found->key, key);
    PMIX_INFO_CONSTRUCT(&how[0]);
    PMIX_INFO_CONSTRUCT(&how[1]);
    PMIx_Info_load(&how[0], PMIX_WAIT, &all, PMIX_INT);
    PMIx_Info_load(&how[1], PMIX_TIMEOUT, &seconds, PMIX_INT);
    return PMIx_Lookup(found, 1, how, 2);
}

int main(void) {
    pmix_proc_t me, other;
    pmix_pdata_t found;
    pmix_value_t own = {.type = PMIX_UINT32}, *theirs;
    if (PMIx_Init(&me, NULL, 0)) return 1;
    own.data.uint32 = 100 + me.rank;
    if (PMIx_Put(PMIX_GLOBAL, "number", &own) || PMIx_Commit()) return 2;
    if (me.rank == 0) {
        pmix_info_t address;
        printf("unknown: %s\n", PMIx_Error_string(look_up("unknown", 1, &found)));
        PMIX_INFO_CONSTRUCT(&address);
        PMIx_Info_load(&address, "channel", "tcp://here:1", PMIX_STRING);
        if (PMIx_Publish(&address, 1)) return 3;
    } else {
        if (look_up("channel", 0, &found)) return 4;
        printf("channel: %s\n", found.value.data.string);
    }
    other = me;
    other.rank = 1 - me.rank;
    if (PMIx_Get(&other, "number", NULL, 0, &theirs)) return 5;
    printf("rank %u got %u\n", me.rank, theirs->data.uint32);
    return PMIx_Fence(NULL, 0, NULL, 0) || PMIx_Finalize(NULL, 0);
}
