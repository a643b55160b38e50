/* The tables behind one device's timeline, map and flame graph. history.js reads them. */
#ifndef KINTSU_TOOLS_TABLES_H
#define KINTSU_TOOLS_TABLES_H

#include "report/findings.h"

#include <stdio.h>

/* Packed as columns.h says. See samples.h for the budget. False if there is no memory. */
bool tables_write(FILE *page, const struct analysis *analysis, uint32_t budget);

#endif
