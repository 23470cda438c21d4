/* "Zero means default", for the fields of attribute structs. */
#ifndef RP_MEM_DEFAULTS_H
#define RP_MEM_DEFAULTS_H

#define RP__OR_DEFAULT(value, fallback) ((value) != 0 ? (value) : (fallback))

#endif
